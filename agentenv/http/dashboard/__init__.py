"""The dashboard: a page of plain JavaScript in `static/`, and the ways by which it reaches the API."""

from agentenv.http.dashboard.app import Dashboard

__all__ = ["Dashboard"]
