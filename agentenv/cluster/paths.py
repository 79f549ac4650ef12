"""What a request is about, as far as that decides its node. No I/O happens here."""

import re

from agentenv.errors import Invalid
from agentenv.http.traffic.request import Request
from agentenv.http.traffic.routing import Router

CREATES = ("/sandboxes", "/v2/sandboxes", "/sandboxes-cold")
SANDBOX_ID = re.compile("[a-z2-7]{20}")

_SANDBOX = re.compile("(?:/v2)?/sandboxes/([^/]+)(?:/.*)?", re.DOTALL)
_VOLUME = re.compile("/(?:volumes|volumecontent)/([a-z2-7]{20})(?:/.*)?")


class Subject:
    def __init__(self, router: Router, request: Request) -> None:
        self.is_traffic = router.claims(request)
        self.path: str = "" if self.is_traffic else request.scope["path"]  # On the control plane.
        self.is_create = request.method == "POST" and self.path in CREATES
        self.is_signed_url = False  # One that names no sandbox.
        named = match[1] if (match := _SANDBOX.fullmatch(self.path)) else None
        if self.is_traffic:
            try:
                named = router.route(request).sandbox_id
                self.is_signed_url = named is None
            except Invalid:
                pass  # Any node can say what is wrong.
        self.sandbox_id = named if named and SANDBOX_ID.fullmatch(named) else ""
        self.volume_id = match[1] if (match := _VOLUME.fullmatch(self.path)) else ""
