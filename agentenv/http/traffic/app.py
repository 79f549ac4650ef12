"""The ASGI application: finds a request's sandbox, hands the request on, and words what went wrong."""

from collections.abc import Sequence

from agentenv.actors.node import Node
from agentenv.errors import AgentEnvError, Unauthenticated
from agentenv.http.traffic import access, failures, interpreter, shared_origin
from agentenv.http.traffic.envd import Envd
from agentenv.http.traffic.exchange import Exchange, Receive, Send
from agentenv.http.traffic.guest import Guest
from agentenv.http.traffic.proxy import proxy
from agentenv.http.traffic.request import Request, Scope
from agentenv.http.traffic.routing import ENVD_PORT, Route, Router
from agentenv.model import Sandbox
from agentenv.tasks import map_in_turns


class Traffic:
    def __init__(self, node: Node, domains: Sequence[str]) -> None:
        self._node = node
        self._router = Router(domains)
        self._envd = Envd()

    def claims(self, scope: Scope) -> bool:
        """Whether the request is for a sandbox rather than for the control plane."""
        return scope["type"] in ("http", "websocket") and self._router.claims(Request(scope))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Exchange(scope, receive, send).serve(self._handle)

    async def _handle(self, exchange: Exchange) -> None:
        route = None
        try:
            route = self._router.route(exchange)
            if visit := exchange.scope.get("visit"):
                visit.routed(self._label(route), route.sandbox_id, self._router.source(exchange))
            sandbox = await self._find(exchange, route)
            with self._node.activity.using(sandbox.id):
                await self._serve(exchange, route, sandbox)
        except AgentEnvError as error:
            await _report(exchange, route, error)

    def _label(self, route: Route) -> str:
        if route.port != ENVD_PORT:
            return "/proxy/*"
        return route.path.decode() if route.path in self._envd.paths else "unmatched"

    async def _serve(self, exchange: Exchange, route: Route, sandbox: Sandbox) -> None:
        guest = Guest(self._node, sandbox.id)
        if route.port == ENVD_PORT:
            await self._envd.serve(exchange, route.path, sandbox, guest)
        else:
            access.check_traffic_token(exchange, sandbox)
            if not self._router.has_sandbox_host(exchange):
                shared_origin.guard(exchange)
            if interpreter.is_target(route, sandbox):
                await interpreter.admit(exchange, route, sandbox, guest)
            else:
                await guest.open()
            await proxy(exchange, route, sandbox, guest.channel, self._node.accounts)

    async def _find(self, request: Request, route: Route) -> Sandbox:
        sandboxes = self._node.records.sandboxes
        if route.sandbox_id is None:
            candidates = list(sandboxes.values())
            matches = await map_in_turns(access.Signature(request).is_from, candidates)
            if True not in matches:
                raise Unauthenticated("invalid signature")
            return candidates[matches.index(True)]
        if route.sandbox_id not in sandboxes:
            raise failures.SandboxGone
        return sandboxes[route.sandbox_id]


async def _report(exchange: Exchange, route: Route | None, error: AgentEnvError) -> None:
    if exchange.started:
        exchange.abort()
        return
    status = failures.http_status(error)
    body = {"code": status, "message": failures.message(error)}
    if status == 502 and route and route.sandbox_id:
        body |= {"sandboxId": route.sandbox_id, "port": route.port}
    await exchange.reply_json(status, body)
