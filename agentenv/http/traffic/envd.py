"""The routes of E2B's envd. It does not run in the guest: its protocol ends here, where JSON and base64 are cheap."""

from agentenv.errors import NotFound
from agentenv.http.traffic import access, commands, filesystem
from agentenv.http.traffic.download import download
from agentenv.http.traffic.exchange import Exchange
from agentenv.http.traffic.failures import SandboxGone, WrongMethod
from agentenv.http.traffic.following import Bookmarks
from agentenv.http.traffic.guest import Guest
from agentenv.http.traffic.rpc import Call
from agentenv.http.traffic.upload import upload
from agentenv.model import Sandbox


class Envd:
    def __init__(self) -> None:
        services = {"process.Process": commands.methods(Bookmarks()), "filesystem.Filesystem": filesystem.METHODS}
        self._methods = {
            f"/{service}/{name}".encode(): method
            for service, methods in services.items()
            for name, method in methods.items()
        }
        self.paths = {b"/files", b"/health", *self._methods}

    async def serve(self, exchange: Exchange, path: bytes, sandbox: Sandbox, guest: Guest) -> None:
        if method := self._methods.get(path):
            access.check_envd_token(exchange, sandbox)
            _allow(exchange, "POST")
            call = Call(exchange, guest, method)
            await guest.open()
            await call.serve()
        elif path == b"/files":
            access.check_file_access(exchange, sandbox)
            _allow(exchange, "GET", "HEAD", "POST")
            await guest.open()
            await (upload if exchange.method == "POST" else download)(exchange, guest.channel)
        elif path == b"/health":
            _allow(exchange, "GET", "HEAD")
            # Clients ask this whenever a stream breaks, so waking the sandbox here would undo every pause.
            if not guest.is_running():
                raise SandboxGone
            await exchange.start(204, [])
        else:
            raise NotFound("envd has no such route")


def _allow(exchange: Exchange, *methods: str) -> None:
    if exchange.method not in methods or exchange.is_websocket:
        raise WrongMethod(f"this route takes only plain HTTP, with the method {' or '.join(methods)}")
