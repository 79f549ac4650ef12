"""A storage daemon to be called without `await`, layers to give it, and a front that can spoil a server's answers."""

import hashlib
import http.client
import itertools
import os
import random
import re
import threading
from collections import Counter
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import trio

from agentenv.storage import layers, remote
from agentenv.storage.client import Storage
from agentenv.storage.fetching import Blob, InFile
from agentenv.storage.packing import pack
from tests.running_server import free_ports

_numbers = itertools.count()


class Node:
    """Has the methods of `Storage`."""

    def __init__(self, home, transport="fuse"):
        self.home = home
        self._storage = Storage(home, transport)

    def __getattr__(self, name):
        return lambda *arguments, **keywords: trio.run(partial(getattr(self._storage, name), *arguments, **keywords))

    def new_path(self):
        return self.home / f"layers/layer{next(_numbers)}"

    def layer_of(self, content):
        raw, layer = self.home / "raw", self.new_path()
        raw.write_bytes(content)
        layers.import_raw(raw, layer)
        raw.unlink()
        return layer

    def linked(self, blob):
        remote.link(blob, layer := self.new_path())
        return layer

    @contextmanager
    def device(self, *stack, writable=True):
        """Gives its name and a descriptor."""
        name = f"device{next(_numbers)}"
        self.create(name, layers.virtual_bytes(stack[-1]), [layer.name for layer in stack], writable=writable)
        fd = self.open(name)
        try:
            yield name, fd
        finally:
            os.close(fd)
            self.remove(name)

    def process(self, module):
        children = psutil.Process(self.daemon_pid()).parent().children()
        return next(child for child in children if module in child.cmdline())


@contextmanager
def running_node(home, transport="fuse"):
    node = Node(home, transport)
    node.daemon_pid()
    try:
        yield node
    finally:
        node.stop()


def free_addresses(count):
    return [f"127.0.0.1:{port}" for port in free_ports(count)]


def packed(layer, target):
    made = pack(layer, target)
    return Blob(InFile(str(target)), made.digest, made.size)


def blob_at(path):
    content = path.read_bytes()
    return Blob(InFile(str(path)), f"sha256:{hashlib.sha256(content).hexdigest()}", len(content))


def new_content(size):
    """It compresses to a half, and has no block of zeros."""
    rng = random.Random(next(_numbers))
    return b"".join(rng.randbytes(2048) * 2 for _ in range(size // 4096))


class Front(ThreadingHTTPServer):
    """Passes requests on. `intercept(request)` may give (status, headers, body) instead; `alter` changes a body."""

    request_queue_size = 128

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.host = f"127.0.0.1:{self.server_port}"
        self.intercept = lambda request: None
        self.alter = lambda body: body
        self.served = []  # The range and the size of each body that was passed on.
        self.blob_reads = []  # The name, the first byte and the size of each range of a repository's blob.

    def served_bytes(self):
        return sum(size for _, size in self.served)

    def blob_bytes(self, name=None):
        return sum(size for its_name, _, size in self.blob_reads if name in (None, its_name))

    def distinct_blob_bytes(self):
        total, ends = 0, Counter()
        for name, first, size in sorted(self.blob_reads):
            total += max(0, first + size - max(first, ends[name]))
            ends[name] = max(ends[name], first + size)
        return total

    def handle_error(self, *_):
        pass  # Clients hang up, and are killed.


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.intercept(self) or self._pass_on()
        self.send_response(status)
        headers.pop("Transfer-Encoding", None)
        for name, value in (headers if self.command == "HEAD" else headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def _pass_on(self):
        connection = http.client.HTTPConnection(self.server.upstream)
        connection.request(
            self.command,
            self.path,
            self.rfile.read(int(self.headers["Content-Length"] or 0)) or None,
            dict(self.headers),
        )
        with connection.getresponse() as response:
            body = response.read()
        connection.close()
        self.server.served.append((self.headers["Range"], len(body)))
        if "/blobs/" in self.path and (span := re.match(r"bytes=(\d+)", self.headers["Range"] or "")):
            self.server.blob_reads.append((self.path.rpartition("/")[2], int(span[1]), len(body)))
        return response.status, dict(response.headers), self.server.alter(body)

    def log_message(self, *_):
        pass


@contextmanager
def running_front(upstream):
    with Front(upstream) as front:
        threading.Thread(target=front.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield front
        finally:
            front.shutdown()
