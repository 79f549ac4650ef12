"""Traffic bound for a sandbox: E2B's envd protocol and the port proxy, translated into requests on the guest channel.

`app` admits a request and hands it to `envd` or `proxy`. `connect`, `routing`, `access` and `multipart` do no I/O.
"""

from agentenv.http.traffic.app import Traffic

__all__ = ["Traffic"]
