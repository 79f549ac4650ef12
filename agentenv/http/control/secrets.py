"""Routes for secrets."""

from agentenv.http.control.routing import Routes

route = Routes()
