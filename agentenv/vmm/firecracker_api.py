"""Firecracker's API: JSON over HTTP/1.1 on a Unix socket. Each call has its own connection, so any may be cancelled."""

from collections.abc import Callable

import h11
import msgspec
import trio

from agentenv.vmm.driver import VmmError, VmmGone

ANSWER_BYTES_MAX = 64 * 1024


class _Answer(msgspec.Struct):
    state: str = ""
    fault_message: str = ""


class Api:
    def __init__(self, connect: Callable[[], trio.socket.SocketType]) -> None:
        self._connect = connect

    async def state(self) -> str:
        """`Not started`, `Running` or `Paused`."""
        return (await self._call("GET", "/", b"")).state

    async def put(self, path: str, **fields: object) -> None:
        await self._call("PUT", path, msgspec.json.encode(fields))

    async def patch(self, path: str, **fields: object) -> None:
        await self._call("PATCH", path, msgspec.json.encode(fields))

    async def _call(self, method: str, path: str, body: bytes) -> _Answer:
        http = h11.Connection(h11.CLIENT)
        headers = [("Host", "vmm"), ("Content-Type", "application/json"), ("Content-Length", str(len(body)))]
        request = http.send(h11.Request(method=method, target=path, headers=headers)) + http.send(h11.Data(body))
        try:
            with self._connect() as connection:
                await trio.SocketStream(connection).send_all(request)
                status, content = await _receive(http, connection)
            answer = msgspec.json.decode(content or b"{}", type=_Answer)
        except (OSError, trio.BrokenResourceError, h11.ProtocolError, ValueError, RecursionError) as error:
            raise VmmGone(f"the VMM has ended ({error})") from None
        if status >= 300:
            raise VmmError(f"the VMM refused {method} {path}: {answer.fault_message[:500]}")
        return answer


async def _receive(http: h11.Connection, connection: trio.socket.SocketType) -> tuple[int, bytes]:
    status, content, room = 0, b"", ANSWER_BYTES_MAX
    while True:
        match http.next_event():
            case h11.NEED_DATA if room > 0:
                received = await connection.recv(room)
                room -= len(received)
                http.receive_data(received)
            case h11.Response(status_code=status):
                pass
            case h11.Data(data=data):
                content += data
            case h11.EndOfMessage():
                return status, content
            case _:
                raise ValueError("its answer is too long, or malformed")
