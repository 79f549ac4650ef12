"""The fetcher's work: bring chunks of remote layers into the cache, once however many ask, and read ahead."""

import contextlib
import itertools
import os
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar, assert_never

import msgspec
import trio

from agentenv import errors
from agentenv.storage import blobs, fetching, peering
from agentenv.storage.cache import CHUNK_BYTES, Cache, Chunks
from agentenv.storage.chunk_digests import Checker
from agentenv.storage.descriptor import RemoteData
from agentenv.storage.fetching import Blob
from agentenv.storage.sources import Reader

ATTEMPTS_ON_DAMAGE = 3
READS_PER_BLOB_MAX = 16
BACKGROUND_READS_MAX = 8  # For each prefetch or read-ahead, which leaves room for reads that somebody waits for.
RUN_CHUNKS_MAX = 4  # Neighbours that are fetched ahead share a request. None crosses a stripe.
AHEAD_CHUNKS_MAX = 64
GAP_CHUNKS_MAX = 2  # The misses of one large read arrive in any order.
STREAMS_MAX = 16  # Sequential readers that are told apart in one blob.
BLOBS_OPEN_MAX = 1024
JUMP_TABLES_BYTES_MAX = 512 << 20

T = TypeVar("T")
Loaded = dict[int, bytes]  # By chunk.


class _Shared(Generic[T]):
    """The outcome of one attempt, for all who wait for it."""

    def __init__(self) -> None:
        self._over = trio.Event()
        self._outcome: T | Exception

    async def attempt(self, work: Callable[[], Awaitable[T]]) -> None:
        try:
            self._outcome = await work()
        except Exception as error:
            self._outcome = error
        self._over.set()

    def has_failed(self) -> bool:
        return isinstance(self._outcome, Exception)

    async def result(self) -> T:
        await self._over.wait()
        if isinstance(self._outcome, Exception):
            raise self._outcome
        return self._outcome


class _ReadAhead:
    """Sees only misses. One within or just past what a stream has asked for continues that stream."""

    def __init__(self) -> None:
        self._streams: deque[range] = deque(maxlen=STREAMS_MAX)

    def after(self, chunk: int, chunks_max: int) -> range:
        """What to fetch next: half as much as the stream has had, so that at most a third is wasted."""
        for stream in self._streams:
            if max(stream.start, stream.stop - 2 * AHEAD_CHUNKS_MAX) <= chunk <= stream.stop + GAP_CHUNKS_MAX:
                self._streams.remove(stream)
                break
        else:
            stream = range(chunk, chunk)
        stop = max(stream.stop, chunk + 1 + min((chunk - stream.start) // 2, chunks_max))
        self._streams.append(range(stream.start, stop))
        return range(max(stream.stop, chunk + 1), stop)


class _OpenBlob:
    def __init__(self, home: Path, blob: Blob, reader: Reader, cache: Cache, fleet: peering.Fleet) -> None:
        self.ahead = _ReadAhead()
        self.memory_bytes = 0
        self._blob, self._reader, self._cache, self._fleet = blob, reader, cache, fleet
        self._read = partial(reader.read, blob)
        self._chunks = Chunks(home, blob.cache_key())
        self._limiter = trio.CapacityLimiter(READS_PER_BLOB_MAX)
        self._content: _Shared[blobs.Content] | None = None
        self._checker: _Shared[Checker | None] | None = None
        # Apart, so that a peer never waits for what this node has asked of a peer: that could go round in a circle.
        self._borrowing: dict[int, _Shared[Loaded]] = {}
        self._loading: dict[int, _Shared[Loaded]] = {}

    async def read_stored(self, offset: int, size: int) -> bytes:
        return await trio.to_thread.run_sync(self._read, offset, size, limiter=self._limiter)

    async def content(self) -> blobs.Content:
        if (opening := self._content) is None:
            opening = self._content = _Shared()
            await opening.attempt(partial(self._in_thread, partial(blobs.unwrap, self._read, self._blob.size)))
            if opening.has_failed():
                self._content = None
        content = await opening.result()
        self.memory_bytes = content.memory_bytes
        return content

    async def load(self, run: list[int], *, for_peer: bool = False) -> Loaded:
        content = await self.content()
        if run[-1] * CHUNK_BYTES >= content.size:
            raise errors.Damaged("it ends where data should be")
        if self._fleet.shares(self._blob) and not for_peer:
            return await self._once(self._borrowing, self._from_owners, content, run)
        return await self._once(self._loading, self._from_source, content, run)

    async def load_missing(self, run: list[int]) -> None:
        content = await self.content()
        if missing := [chunk for chunk in run if chunk * CHUNK_BYTES < content.size and self._lacks(chunk)]:
            await self.load(missing)

    def _lacks(self, chunk: int) -> bool:
        return not (chunk in self._loading or chunk in self._borrowing or os.path.exists(self._chunks.path(chunk)))

    async def _once(
        self,
        flights: dict[int, _Shared[Loaded]],
        fetch: Callable[[blobs.Content, list[int]], Awaitable[Loaded]],
        content: blobs.Content,
        run: list[int],
    ) -> Loaded:
        found: Loaded = {}
        while flight := next((flights[chunk] for chunk in run if chunk in flights and chunk not in found), None):
            with contextlib.suppress(errors.Damaged):  # The damage may be in a neighbour that was fetched with it.
                found |= await flight.result()
        for chunk in set(run) - found.keys():
            cached = bytearray(_size_of(content, chunk))
            if self._chunks.read_into(memoryview(cached), chunk, 0):  # It has come since the asker looked.
                found[chunk] = bytes(cached)
        if missing := [chunk for chunk in run if chunk not in found]:
            flights.update(dict.fromkeys(missing, flight := _Shared()))
            await flight.attempt(partial(fetch, content, missing))
            for chunk in missing:
                del flights[chunk]
            found |= await flight.result()
        return found

    async def _from_owners(self, content: blobs.Content, run: list[int]) -> Loaded:
        loaded: Loaded = {}
        for neighbours in _runs(run):
            borrowed = await self._borrow(content, neighbours, self._fleet.from_owner)
            loaded |= borrowed or await self._once(self._loading, self._from_source, content, neighbours)
        return loaded

    async def _from_source(self, content: blobs.Content, run: list[int]) -> Loaded:
        def read(neighbours: list[int]) -> Loaded:
            return self._keep(neighbours, content.read(*_span(content, neighbours)))

        loaded: Loaded = {}
        for neighbours in _runs(run):
            borrowed = await self._borrow(content, neighbours, self._fleet.from_holder)
            loaded |= borrowed or await self._in_thread(partial(read, neighbours))
        return loaded

    async def _borrow(self, content: blobs.Content, neighbours: list[int], ask: peering.Ask) -> Loaded | None:
        if not (self._fleet.shares(self._blob) and (checker := await self._open_checker(content))):
            return None
        offset, size = _span(content, neighbours)

        async def is_right(data: bytes) -> bool:
            with contextlib.suppress(errors.Damaged):  # Harm to the digests must not fail a read of a whole blob.
                return await self._in_thread(partial(checker.matches, neighbours[0], data))
            return False

        data = await ask(self._blob, offset, size, is_right)
        return await self._in_thread(partial(self._keep, neighbours, data)) if data else None

    async def _open_checker(self, content: blobs.Content) -> Checker | None:
        """None if the repository has no digests of this blob's chunks: then no peer could be believed."""

        def open_checker() -> Checker | None:
            with contextlib.suppress(errors.Damaged):
                return Checker(partial(self._reader.read, listing), -(-content.size // CHUNK_BYTES))
            return None

        if (opening := self._checker) is None:
            listing, opening = self._fleet.chunk_digests_of(self._blob), _Shared()
            self._checker = opening
            await opening.attempt(partial(self._in_thread, open_checker))
            if opening.has_failed():
                self._checker = None
        return await opening.result()

    def _keep(self, neighbours: list[int], data: bytes) -> Loaded:
        loaded = {chunk: data[n * CHUNK_BYTES : (n + 1) * CHUNK_BYTES] for n, chunk in enumerate(neighbours)}
        settings = self._reader.settings()
        for chunk, each in loaded.items():
            self._cache.store(self._chunks.path(chunk), self._chunks.encode(chunk, each), settings)
        return loaded

    async def _in_thread(self, work: Callable[[], T]) -> T:
        for _ in range(ATTEMPTS_ON_DAMAGE - 1):
            with contextlib.suppress(errors.Damaged):  # It may have been damaged on the way.
                return await trio.to_thread.run_sync(work, limiter=self._limiter)
        return await trio.to_thread.run_sync(work, limiter=self._limiter)


class Loader:
    def __init__(self, home: Path, reader: Reader, nursery: trio.Nursery) -> None:
        self._home, self._reader, self._nursery = home, reader, nursery
        self._cache = Cache(home)
        self._fleet = peering.Fleet(nursery, self._lend)
        self._blobs: OrderedDict[Blob, _OpenBlob] = OrderedDict()  # Least lately used first.
        self._decoder = msgspec.json.Decoder(fetching.Request)

    async def answer(self, stream: trio.SocketStream) -> None:
        with contextlib.suppress(trio.BrokenResourceError):
            line = b""
            while not line.endswith(b"\n"):
                line += (received := await stream.receive_some())
                if not received or len(line) > fetching.REQUEST_BYTES_MAX:
                    return
            await stream.send_all(fetching.encode_reply(await self._outcome(line)))

    async def _outcome(self, line: bytes) -> bytes | errors.AgentEnvError:
        try:
            return await self._carry_out(self._decoder.decode(line))
        except errors.AgentEnvError as error:
            return error
        except Exception as error:  # Its text could quote a secret.
            return errors.AgentEnvError(f"the fetcher failed with {type(error).__name__}")

    async def _carry_out(self, request: fetching.Request) -> bytes:
        match request:
            case fetching.Measure(blob):
                return str((await self._open(blob).content()).size).encode()
            case fetching.Load(blob, chunk):
                opened = self._open(blob)
                if ahead := opened.ahead.after(chunk, min(AHEAD_CHUNKS_MAX, self._room_chunks() // 8)):
                    self._nursery.start_soon(self._in_background, [(blob, each) for each in ahead])
                return (await opened.load([chunk]))[chunk]
            case fetching.ReadStored(blob, offset, size):
                return await self._open(blob).read_stored(offset, size)
            case fetching.Prefetch(named, chunks):
                await trio.to_thread.run_sync(self._cache.shrink, self._reader.settings())
                wanted = chunks[: self._room_chunks() // 2]  # More would evict its own beginning.
                self._nursery.start_soon(self._in_background, [(named[place], chunk) for place, chunk in wanted])
                return b""
            case fetching.Meet():
                self._fleet.meet(request)
                return b""
            case _:
                assert_never(request)

    async def _lend(self, blob: Blob, offset: int, size: int, may_load: bool) -> bytes | None:
        if not may_load:
            cached = memoryview(bytearray(size))
            return bytes(cached) if RemoteData(self._home, blob).read_if_cached(cached, offset) else None
        run = list(range(offset // CHUNK_BYTES, -(-(offset + size) // CHUNK_BYTES)))
        loaded = await self._open(blob).load(run, for_peer=True)
        return b"".join(loaded[chunk] for chunk in run)[offset % CHUNK_BYTES :][:size]

    def _room_chunks(self) -> int:
        return min(self._reader.settings().cache_bytes_max, self._cache.room_bytes) // CHUNK_BYTES

    def _open(self, blob: Blob) -> _OpenBlob:
        if blob not in self._blobs:
            memory_bytes = sum(each.memory_bytes for each in self._blobs.values())
            while len(self._blobs) >= BLOBS_OPEN_MAX or memory_bytes > JUMP_TABLES_BYTES_MAX:
                memory_bytes -= self._blobs.popitem(last=False)[1].memory_bytes
            self._blobs[blob] = _OpenBlob(self._home, blob, self._reader, self._cache, self._fleet)
        self._blobs.move_to_end(blob)
        return self._blobs[blob]

    async def _in_background(self, chunks: list[tuple[Blob, int]]) -> None:
        """Give up at a failure: whoever needs a chunk will ask for it, and hear of that."""
        groups = itertools.groupby(chunks, key=lambda each: each[0])
        runs = deque((blob, run) for blob, group in groups for run in _runs(chunk for _, chunk in group))

        async def work() -> None:
            while runs:
                blob, run = runs.popleft()
                try:
                    await self._open(blob).load_missing(run)
                except Exception:
                    runs.clear()

        async with trio.open_nursery() as nursery:
            for _ in range(min(BACKGROUND_READS_MAX, len(runs))):
                nursery.start_soon(work)


async def serve(home: Path, reader: Reader, listener: int) -> None:
    async with trio.open_nursery() as nursery:
        listening = trio.SocketListener(trio.socket.socket(fileno=listener))
        await trio.serve_listeners(Loader(home, reader, nursery).answer, [listening])


def _size_of(content: blobs.Content, chunk: int) -> int:
    return min(CHUNK_BYTES, content.size - chunk * CHUNK_BYTES)


def _span(content: blobs.Content, neighbours: list[int]) -> tuple[int, int]:
    return neighbours[0] * CHUNK_BYTES, sum(_size_of(content, chunk) for chunk in neighbours)


def _runs(chunks: Iterable[int]) -> Iterator[list[int]]:
    run: list[int] = []
    for chunk in chunks:
        if run and (chunk != run[-1] + 1 or chunk % RUN_CHUNKS_MAX == 0):
            yield run
            run = []
        run.append(chunk)
    if run:
        yield run
