"""envd's filesystem service: everything about files but their contents."""

# mypy does not see that a struct inherits `frozen`.
# mypy: disable-error-code="misc"

import posixpath
import re
import secrets
import stat
import time
from typing import Annotated, NoReturn

import msgspec
from msgspec import Meta

from agentenv.errors import NotFound, TooLarge
from agentenv.guest import wire
from agentenv.http.traffic import connect
from agentenv.http.traffic.connect import Message
from agentenv.http.traffic.rpc import Call, Method
from agentenv.tasks import map_in_turns

LISTING_BYTES_MAX = 32 * 1024 * 1024  # As JSON: over 100,000 usual entries.

_WATCHER_HANDLES = 1 << 62  # The lowest. Far above the channel's own, so that an id can name only a watcher.
_WATCHER_ID = re.compile("[4-7][0-9a-f]{15}")
_KEEPALIVE = connect.frame({"keepalive": {}})


class PathRequest(Message):
    path: str = ""


class MoveRequest(Message):
    source: str = ""
    destination: str = ""


class ListRequest(PathRequest):
    depth: Annotated[int, Meta(ge=0, lt=2**32)] = 1


class WatchRequest(PathRequest):
    recursive: bool = False
    include_entry: bool = False


class WatcherRequest(Message):
    watcher_id: str = ""

    @property
    def handle(self) -> wire.Handle:
        if not _WATCHER_ID.fullmatch(self.watcher_id):
            raise NotFound("there is no watcher with that id")
        return int(self.watcher_id, 16)


async def _stat(call: Call) -> object:
    request = await call.request(PathRequest)
    return await _entry_reply(call, wire.Stat(request.path, call.user))


async def _make_dir(call: Call) -> object:
    request = await call.request(PathRequest)
    return await _entry_reply(call, wire.MakeDir(request.path, call.user))


async def _move(call: Call) -> object:
    request = await call.request(MoveRequest)
    return await _entry_reply(call, wire.Move(request.source, call.user, request.destination))


async def _entry_reply(call: Call, request: wire.Request) -> object:
    return {"entry": _describe(await call.guest.channel.call(request, wire.Entry))}


async def _remove(call: Call) -> object:
    request = await call.request(PathRequest)
    await call.guest.channel.call(wire.Remove(request.path, call.user), wire.Done)
    return {}


async def _list_dir(call: Call) -> object:
    request = await call.request(ListRequest)
    channel = call.guest.channel
    listing = bytearray()
    with channel.handle() as handle:
        opened = channel.ask(wire.OpenDir(handle, request.path, call.user, request.depth), wire.Done)
        while True:
            pair = [channel.ask(wire.Read(handle), wire.Entries) for _ in range(2)]  # Usually all, and then the end.
            await opened.answer()
            for pending in pair:
                entries = (await pending.answer()).entries
                if not entries:
                    return {"entries": msgspec.Raw(b"[" + listing[1:] + b"]")}
                listing += b"".join(await map_in_turns(lambda entry: b"," + _encode(entry), entries))
                if len(listing) > LISTING_BYTES_MAX:
                    raise TooLarge(f"the listing is over the limit of {LISTING_BYTES_MAX} bytes; ask for less depth")


async def _watch_dir(call: Call) -> NoReturn:
    request = await call.request(WatchRequest)
    channel = call.guest.channel
    with channel.handle() as handle:
        await _arm(call, handle, request, lasting=False)
        await call.send(connect.frame({"start": {}}))
        while True:
            answer = await call.wait(channel.ask(wire.ReadEvents(handle, wait=True), wire.FileEvents), _KEEPALIVE)
            frames = await map_in_turns(lambda event: connect.frame({"filesystem": _event(event)}), answer.events)
            await call.send(b"".join(frames))


async def _create_watcher(call: Call) -> object:
    request = await call.request(WatchRequest)
    handle = _WATCHER_HANDLES + secrets.randbelow(_WATCHER_HANDLES)
    try:
        await _arm(call, handle, request, lasting=True)
    except BaseException:  # No client will learn the id, so none could remove it.
        call.guest.channel.tell(wire.Close(handle))
        raise
    return {"watcherId": f"{handle:x}"}


async def _arm(call: Call, handle: wire.Handle, request: WatchRequest, *, lasting: bool) -> None:
    watch = wire.Watch(handle, request.path, call.user, request.recursive, request.include_entry, lasting)
    await call.guest.channel.call(watch, wire.Done)


async def _get_watcher_events(call: Call) -> object:
    request = await call.request(WatcherRequest)
    answer = await call.guest.channel.call(wire.ReadEvents(request.handle, wait=False), wire.FileEvents)
    return {"events": await map_in_turns(_event, answer.events)}


async def _remove_watcher(call: Call) -> object:
    request = await call.request(WatcherRequest)
    channel = call.guest.channel
    # Close succeeds for any handle, so it takes a read to tell whether the watcher existed.
    exists = channel.ask(wire.ReadEvents(request.handle, wait=False), wire.FileEvents)
    channel.tell(wire.Close(request.handle))
    await exists.answer()
    return {}


def _event(event: wire.FileEvent) -> object:
    described: dict[str, object] = {"name": event.name, "type": f"EVENT_TYPE_{event.kind.upper()}"}
    if event.entry:
        described["entry"] = _describe(event.entry)
    return described


def _encode(entry: wire.Entry) -> bytes:
    return msgspec.json.encode(_describe(entry))


def _describe(entry: wire.Entry) -> object:
    seconds, nanoseconds = divmod(entry.modified_ns, 10**9)
    described: dict[str, object] = {
        "name": posixpath.basename(entry.path) or "/",
        "path": entry.path,
        "type": f"FILE_TYPE_{entry.kind.upper()}",
        "size": str(entry.size),
        "mode": entry.mode & 0o777,
        "permissions": stat.filemode(entry.mode),
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{nanoseconds:09}Z",
    }
    if entry.link_target is not None:
        described |= {"symlinkTarget": entry.link_target, "isSymlink": True}
    if entry.metadata:
        described["metadata"] = entry.metadata
    return described


METHODS = {
    "Stat": Method(_stat),
    "MakeDir": Method(_make_dir),
    "Move": Method(_move),
    "Remove": Method(_remove),
    "ListDir": Method(_list_dir),
    "WatchDir": Method(_watch_dir, streams=True),
    "CreateWatcher": Method(_create_watcher),
    "GetWatcherEvents": Method(_get_watcher_events),
    "RemoveWatcher": Method(_remove_watcher),
}
