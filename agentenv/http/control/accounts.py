"""Routes for accounts."""

from agentenv.http.control.routing import Routes

route = Routes()
