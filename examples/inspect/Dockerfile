FROM python:3.13-bookworm
# Commands start here, and relative file paths start at root's home, so the two must be the same.
WORKDIR /root
# One check starts a command here as another user.
RUN chmod 755 /root
