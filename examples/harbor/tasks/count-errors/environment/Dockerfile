FROM python:3.13-bookworm
ENV SERVICE_LOG=/var/log/service.log PATH=/opt/tools:$PATH
COPY count-level /opt/tools/
RUN useradd --create-home analyst && printf 'INFO up\nERROR disk\nINFO retry\nERROR disk\n' > $SERVICE_LOG
USER analyst
WORKDIR /home/analyst
