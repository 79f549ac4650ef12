"""The operator's extension: a web service that hears of each start and stop, and may refuse a start."""

from typing import Any

import httpx
import msgspec
import structlog

from agentenv.config import ExtensionConfig
from agentenv.errors import AgentEnvError, Invalid
from agentenv.model import Sandbox
from agentenv.tasks import within

Params = dict[str, Any]
log = structlog.get_logger()


class _Patched(msgspec.Struct, rename="camel"):
    custom_extension_params: Params


class Extension:
    def __init__(self, config: ExtensionConfig) -> None:
        self._config = config
        # No connection is kept, so there is nothing to close.
        limits = httpx.Limits(max_keepalive_connections=0)
        self._client = httpx.AsyncClient(limits=limits, timeout=None, trust_env=False)

    def check(self, params: Params) -> None:
        if params and not self._config.url:
            raise Invalid("customExtensionParams needs an extension, and custom_extension.url is not set")

    async def starting(self, sandbox: Sandbox) -> None:
        """Before the user's processes run."""
        if self._config.url and sandbox.vm:
            await self._post(
                "start-resume" if sandbox.snapshot.memory else "start-fresh",
                sandboxId=sandbox.id,
                sandboxInstanceId=sandbox.instance,
                networkNamespacePath=f"/proc/{sandbox.vm.pid}/ns/net",
                customExtensionParams=sandbox.settings.extension_params,
            )

    async def stopped(self, sandbox: Sandbox) -> None:
        """After a pause or an end, which a failure here cannot undo."""
        if self._config.url:
            try:
                await self._post("stop", sandboxId=sandbox.id, sandboxInstanceId=sandbox.instance)
            except AgentEnvError as error:
                log.warning("the extension did not hear of a stop", error=str(error))

    async def patch(self, sandbox: Sandbox, patch: Params) -> Params:
        if not self._config.url:
            raise Invalid("there is no extension: custom_extension.url is not set")
        try:
            reply = await self._post("patch-params", sandboxId=sandbox.id, patch=patch)
            return msgspec.json.decode(reply, type=_Patched).custom_extension_params
        except (AgentEnvError, msgspec.DecodeError) as error:
            raise Invalid(f"the patch was not applied: {error}") from None

    async def _post(self, hook: str, **fields: object) -> bytes:
        limit_ms = self._config.timeout_ms
        try:
            with within(limit_ms / 1000, lambda: AgentEnvError(f"the extension's {hook} hook took over {limit_ms} ms")):
                reply = await self._client.post(f"{self._config.url.rstrip('/')}/sandbox-hook/{hook}", json=fields)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise AgentEnvError(f"the extension's {hook} hook failed: {type(error).__name__} {error}") from None
        if not reply.is_success:
            raise AgentEnvError(f"the extension's {hook} hook answered {reply.status_code}: {reply.text[:500]}")
        return reply.content
