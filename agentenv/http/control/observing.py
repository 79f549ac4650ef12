"""Routes for observing."""

from agentenv.http.control.routing import Routes

route = Routes()
