"""Routes for images."""

from agentenv.http.control.routing import Routes

route = Routes()
