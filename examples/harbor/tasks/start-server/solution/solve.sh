#!/bin/bash
echo ready > /srv/index.html
setsid python3 -m http.server --bind 127.0.0.1 --directory /srv 8000 > /tmp/server.log 2>&1 &
for _ in {1..60}; do curl --silent 127.0.0.1:8000 && break; sleep 1; done
