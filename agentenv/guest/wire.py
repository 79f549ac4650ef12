"""The channel between host and agent: its frames and its messages. No I/O happens here.

The host asks and the agent answers, in any order, matched by id. The agent never speaks unasked, so a reader that
stops asking is all the flow control there is. A request with id 0 wants no answer.

A snapshot holds a running agent, so these types are a stored format: never reuse a tag or reorder fields, and give a
new field a default. Any other change needs a new VERSION.
"""

# mypy does not see that a struct inherits `frozen`.
# mypy: disable-error-code="misc"

from typing import Annotated, Generic, Literal, TypeVar

import msgspec
from msgspec import Meta

VERSION = 1
REVISION = 2  # Counts additions, since an agent ignores a request that it does not know: OpenSurvey, and Prime.
PORT_NAME = "agentenv"
FRAME_BYTES_MAX = 1024 * 1024
CHUNK_BYTES_MAX = 512 * 1024  # Of file, stream or process data in one frame.
BOOTED = b"agentenv agent is listening"  # Sent once, unframed: what the host sends before that is lost.

# A frame is START, a 4-byte little-endian size, the body and END. A host that may have died in the middle of a frame
# sends PADDING before its Hello: the zeros fill the cut frame, which then lacks its END and is dropped.
START, END = 0xA5, 0x5A
PADDING = bytes(FRAME_BYTES_MAX + 6)


class WireError(Exception):
    """The other side does not follow the protocol."""


class Message(msgspec.Struct, array_like=True, frozen=True, gc=False):
    pass


Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Handle = int  # Chosen by the host, so that it can use and close one without waiting for the answer that opens it.
Stream = Literal["stdout", "stderr", "pty"]
FailureCode = Literal[
    "invalid_argument",
    "unauthenticated",
    "not_found",
    "already_exists",
    "permission_denied",
    "resource_exhausted",
    "no_space",
    "unavailable",
    "internal",
]
EventKind = Literal["create", "write", "remove", "rename", "chmod"]


# Answers


class Done(Message, tag=0):
    pass


class Failed(Message, tag=1):
    """Any request can be answered so. The codes are Connect's, and `no_space`."""

    code: FailureCode
    message: str


class Welcome(Message, tag=2):
    version: int
    revision: int = 0


class Following(Message, tag=3):
    pid: Count
    offset: Count


class Exit(Message):
    code: int  # Negative for death by that signal.
    cause: Literal["itself", "deadline", "out_of_memory"] = "itself"


class Output(Message, tag=4):
    """A run of a process's output. Offsets count the bytes of all its streams together, in the order read."""

    offset: Count  # Past the one asked for if older output was dropped.
    chunks: list[tuple[Stream, bytes]]
    exit: Exit | None = None  # Set once no output remains.


class Command(Message):
    program: str
    args: list[str]
    env: dict[str, str]
    cwd: str | None = None
    tag: str | None = None


class Processes(Message, tag=5):
    running: list[tuple[Count, Command]]


class Entry(Message, tag=6):
    path: str
    kind: Literal["file", "directory", "symlink"]  # Of a link's target; "symlink" only if that is missing.
    size: Count
    mode: Annotated[int, Meta(ge=0, lt=1 << 16)]  # A whole st_mode: the link's file type, the target's permissions.
    owner: str
    group: str
    modified_ns: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
    link_target: str | None = None
    metadata: dict[str, str] = {}


class Entries(Message, tag=7):
    entries: list[Entry]  # Empty at the end.


class Data(Message, tag=8):
    data: bytes  # Empty at the end.


class FileEvent(Message):
    name: str
    kind: EventKind
    entry: Entry | None = None


class FileEvents(Message, tag=9):
    events: list[FileEvent]


class Usage(Message, tag=10):
    """Sizes are bytes. CPU times count from boot, in clock ticks, over all CPUs."""

    cpu_busy: Count
    cpu_total: Count
    memory_used: Count
    memory_total: Count
    memory_cache: Count
    disk_used: Count
    disk_total: Count
    is_pinned: bool = False  # The clock or the seed that its identity asks for is in force.


class FileState(Message):
    path: bytes
    mode: Annotated[int, Meta(ge=0, lt=1 << 16)]
    uid: Count
    gid: Count
    size: Count
    inode: Count
    changed_ns: int
    link_target: bytes


class Surveyed(Message, tag=11):
    files: list[FileState]  # Empty at the end.


Answer = (
    Done | Failed | Welcome | Following | Output | Processes | Entry | Entries | Data | FileEvents | Usage | Surveyed
)


# Requests: the session and the machine


class Hello(Message, tag=20):
    """Begin a session: forget the last one's handles and unsent answers, send the bare nonce, then Welcome."""

    nonce: bytes


class Quiesce(Message, tag=21):
    """Freeze the user's processes, answer Done, then send nothing until Wake or Hello."""

    flush_disk: bool = False  # Also make the disk whole by itself, for a snapshot without memory.


class Mount(Message):
    """The n-th of these is the disk with the serial number `disk<n>`, counting from 1."""

    path: str
    sub_path: str
    read_only: bool


class Identity(Message):
    """Who this guest is from now on."""

    hostname: str
    env: dict[str, str]  # The template's and the sandbox's variables.
    user: str  # For requests that name none.
    workdir: str | None
    mounts: list[Mount] = []  # Made once, after a boot.
    trusted_ca: bytes = b""  # A certificate that the guest's programs should trust, in PEM.
    rollbacks: int = 0  # When this or the host name changes, warm processes are told to reseed.
    # These two take effect when the host name changes.
    clock_ns: int | None = None  # The time of day goes on from here.
    seed: bytes = b""  # 32 bytes, from which commands get their randomness.


class Wake(Message, tag=22):
    """Set the clock, reseed the kernel, take the identity, and only then thaw the user's processes. Done."""

    unix_ns: int | None  # None leaves the clock alone.
    seed: bytes
    identity: Identity | None = None
    # Then `unix_ns` is when the VM, stopped since Quiesce, ran again. The agent adds the time that it has run since,
    # so the clock is right however long a busy host has kept this request waiting.
    since_quiet: bool = False


class WarmUp(Message, tag=23):
    """Run through what a first command needs, while the user's processes stay frozen. Leaves no trace. Done."""


class Prime(Message, tag=26):
    """A short WarmUp for a guest that is awake, unless it has been put to work in this session. Done."""


class Measure(Message, tag=24):
    """Usage."""


class Settle(Message, tag=28):
    """What runs now is the template's own, and no client's work. Done."""


class CheckIdle(Message, tag=29):
    """Done if the guest could be stopped for a while with no effect on anyone, or else `unavailable`."""


class Close(Message, tag=25):
    """Close any handle, first answering what waits on it. Done, also for an unknown one."""

    handle: Handle
    offset: int | None = None  # For a process: how much of its output reached the client.


# Requests: processes. `process` is a pid or a tag.


class Start(Message, tag=30):
    """Start a command and follow it. Following."""

    handle: Handle
    command: Command
    user: str | None
    stdin: bool = False
    terminal: tuple[int, int] | None = None  # Columns and rows.
    deadline_ms: int | None = None  # Then its whole process tree is killed. Time spent paused does not count.


class Follow(Message, tag=31):
    """Follow a running or ended process, by default from the first byte that no client was sent. Following."""

    handle: Handle
    process: int | str
    offset: int | None = None


class ReadOutput(Message, tag=32):
    """Wait for the handle's next Output. Asking confirms that the one before it reached the client."""

    handle: Handle


class ListProcesses(Message, tag=33):
    """Processes."""


class Input(Message, tag=34):
    """Done, once the process's pipe or terminal has taken all of it."""

    process: int | str
    data: bytes
    terminal: bool


class CloseInput(Message, tag=35):
    process: int | str


class Signal(Message, tag=36):
    process: int | str
    number: int


class Resize(Message, tag=37):
    process: int | str
    terminal: tuple[int, int]


# Requests: files. The user decides where `~` and relative paths start, and who owns what is made.


class Stat(Message, tag=40):
    """Entry."""

    path: str
    user: str | None


class MakeDir(Message, tag=41):
    """Entry."""

    path: str
    user: str | None


class Move(Message, tag=42):
    """Entry."""

    path: str
    user: str | None
    destination: str


class Remove(Message, tag=43):
    path: str
    user: str | None


class OpenDir(Message, tag=44):
    """Done. Each Read then gives Entries."""

    handle: Handle
    path: str
    user: str | None
    depth: int


class OpenRead(Message, tag=45):
    """Entry. Each Read then gives Data. Files under /proc are longer than their stated size."""

    handle: Handle
    path: str
    user: str | None


class Seek(Message, tag=46):
    handle: Handle
    offset: int


class OpenWrite(Message, tag=47):
    """Create or empty a file, for Write. Entry."""

    handle: Handle
    path: str
    user: str | None
    metadata: dict[str, str] = {}


class Read(Message, tag=48):
    """Take what comes next from a file, a directory or a connection. Reads of one handle are answered in order."""

    handle: Handle
    size: int = CHUNK_BYTES_MAX


class Write(Message, tag=49):
    """Done, once the file or connection has taken all of it. Writes to one handle happen in order."""

    handle: Handle
    data: bytes


class Watch(Message, tag=50):
    """Done, once armed. A lasting watcher outlives the session; its handle is random, and only Close ends it."""

    handle: Handle
    path: str
    user: str | None
    recursive: bool
    entries: bool
    lasting: bool


class ReadEvents(Message, tag=51):
    """FileEvents: those that have happened since the last time."""

    handle: Handle
    wait: bool


class OpenSurvey(Message, tag=52):
    """Done. Each Read then gives Surveyed, for the path and all below it that is on a disk."""

    handle: Handle
    path: str


# Requests: ports


class Dial(Message, tag=60):
    """Connect to a TCP port from inside the guest, for Read and Write. Done, or `unavailable` if nothing listens."""

    handle: Handle
    port: int


Request = (
    Hello | Quiesce | Wake | WarmUp | Prime | Measure | Settle | CheckIdle | Close
    | Start | Follow | ReadOutput | ListProcesses | Input | CloseInput | Signal | Resize
    | Stat | MakeDir | Move | Remove | OpenDir | OpenRead | Seek | OpenWrite | Read | Write | Watch | ReadEvents
    | OpenSurvey | Dial
)  # fmt: skip

_encoder = msgspec.msgpack.Encoder()
M = TypeVar("M")


def frame(request_id: int, message: Request | Answer) -> bytearray:
    encoded = bytearray(5)
    _encoder.encode_into((request_id, message), encoded, 5)
    size = len(encoded) - 5
    if size > FRAME_BYTES_MAX:
        raise WireError(f"a message of {size} bytes is over the limit of {FRAME_BYTES_MAX}")
    encoded[:5] = (size << 8 | START).to_bytes(5, "little")
    encoded.append(END)
    return encoded


class Decoder(Generic[M]):
    """Turns bytes, cut anywhere, into messages."""

    def __init__(self, messages: "msgspec.msgpack.Decoder[tuple[int, M]]") -> None:
        self.buffer = bytearray()
        self._messages = messages

    def take(self) -> tuple[int, M] | None:
        """Remove the next frame, or return None if it is incomplete. A WireError has consumed at least one byte."""
        buffer = self.buffer
        if not buffer:
            return None
        if buffer[0] != START:
            start = buffer.find(START)
            del buffer[: start if start > 0 else len(buffer)]
            raise WireError("bytes outside a frame")
        if len(buffer) < 5:
            return None
        end = 5 + int.from_bytes(buffer[1:5], "little")
        if end - 5 > FRAME_BYTES_MAX:  # The sender picks this number: refuse before waiting for the body.
            del buffer[:1]
            raise WireError(f"a frame of {end - 5} bytes is over the limit of {FRAME_BYTES_MAX}")
        if len(buffer) <= end:
            return None
        try:
            if buffer[end] != END:
                raise WireError("a frame without its end mark")
            with memoryview(buffer)[5:end] as body:
                return self._messages.decode(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise WireError(f"a malformed frame: {error}") from None
        finally:
            del buffer[: end + 1]


REQUESTS: "msgspec.msgpack.Decoder[tuple[int, Request]]" = msgspec.msgpack.Decoder(tuple[int, Request])
ANSWERS: "msgspec.msgpack.Decoder[tuple[int, Answer]]" = msgspec.msgpack.Decoder(tuple[int, Answer])
