"""Routes for templates."""

from agentenv.http.control.routing import Routes

route = Routes()
