# docker build -f deploy/Dockerfile -t agentenv .
# docker run -d --privileged --cgroupns=host -p 127.0.0.1:8000:8000 -v aenv:/var/lib/aenv agentenv
FROM debian:13-slim AS build
RUN apt-get update -qq && apt-get install -qq --yes --no-install-recommends ca-certificates patchelf python3-venv
WORKDIR /source
COPY . .
RUN python3 -m venv /venv && /venv/bin/python deploy/bundle.py dist

FROM debian:13-slim
RUN --mount=from=build,source=/source,target=/source \
    /source/deploy/install.sh --no-service \
    && apt-get install -qq --yes --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/*
ENV API_ADDR=0.0.0.0:8000 AENV_CONFIG_PATH=/etc/aenv/aenv.toml
VOLUME /var/lib/aenv
EXPOSE 8000
HEALTHCHECK --start-period=15m CMD ["aenv", "auth", "--status"]
# The storage daemon leaves its parent, so process 1 must reap.
ENTRYPOINT ["tini", "--", "aenv-server"]
