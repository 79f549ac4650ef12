"""Real fetchers as each other's peers, on a repository in a directory."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import httpx
import pytest

from agentenv import errors
from agentenv.storage import cache, fetching, remote
from agentenv.storage.objects import Directory
from agentenv.storage.packing import pack
from agentenv.storage.peer_http import CLOCKS_APART_SECONDS_MAX, RANGE_BYTES_MAX, Wanted
from agentenv.storage.repository import Repository
from tests.remote_layers import free_addresses, new_content, running_front, running_node

MIB = 1 << 20
SECRET = os.urandom(32)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("repository")


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    with ExitStack() as stack:
        nodes = [stack.enter_context(running_node(tmp_path_factory.mktemp("home"))) for _ in range(2)]
        for node, address in zip(nodes, free_addresses(2), strict=True):
            node.address = address
        yield nodes


@pytest.fixture
def meet(root):
    def meet(node, *peers, secret=SECRET):
        fetching.ask(node.home, fetching.Meet(node.address, peers, secret, str(root), 50))

    return meet


class Published:
    """A layer in the repository that both nodes have opened, and cached nothing of."""

    def __init__(self, root, nodes):
        repository, self.content = Repository(Directory(root), root, shared=True), new_content(6 * MIB)
        source = nodes[0].layer_of(self.content)
        repository.put_packed(source.name, packed := pack(source))
        self.layer, self.packed, self.blob = source.name, packed, root / "blobs" / packed.name
        for node in nodes:
            (node.home / "layers" / self.layer).unlink(missing_ok=True)
            repository.get_layer(node.home / "layers" / self.layer)
        for node in nodes:
            shutil.rmtree(cache.directory_of(node.home), ignore_errors=True)

    def is_read_by(self, node):
        with node.device(node.home / "layers" / self.layer, writable=False) as (_, fd):
            return b"".join(os.pread(fd, MIB, at) for at in range(0, len(self.content), MIB)) == self.content

    @contextmanager
    def spoilt(self):
        """Whatever is read right meanwhile has not come from the repository."""
        whole = self.blob.read_bytes()
        self.blob.write_bytes(bytes(len(whole)))
        yield
        self.blob.write_bytes(whole)


@pytest.fixture
def published(root, nodes, meet):
    for node in nodes:
        meet(node, node.address)
    return Published(root, nodes)


def test_a_node_offers_what_it_has_fetched_to_one_that_joins_later(nodes, meet, published):
    old, new = nodes
    assert published.is_read_by(old)
    for node in nodes:
        meet(node, old.address, new.address)
    with published.spoilt():
        assert published.is_read_by(new)


def test_nodes_that_each_take_the_other_for_the_owner_do_not_wait_for_ever(nodes, meet, published):
    first, second = nodes
    meet(first, second.address)
    meet(second, first.address)
    with ThreadPoolExecutor() as threads:
        assert all(threads.map(published.is_read_by, nodes))
    assert "doing without" not in "".join((each.home / "devices/daemon.log").read_text() for each in nodes)


@pytest.mark.parametrize("fault", ["does not match", "wrong length", "answers 401", "does not answer"])
def test_a_faulty_peer_is_named_and_the_repository_is_read_instead(nodes, meet, published, fault):
    asker, peer = nodes
    meet(peer, peer.address, secret=b"another" if fault == "answers 401" else SECRET)
    with running_front(peer.address) as front:
        front.alter = lambda body: (
            body[:-1] + (b"" if fault == "wrong length" else bytes([body[-1] ^ 1]) if body else b"")
        )
        address = free_addresses(1)[0] if fault == "does not answer" else front.host
        meet(asker, address)
        assert published.is_read_by(asker)
    lines = (asker.home / "devices/daemon.log").read_text().splitlines()
    assert any(address in line and fault in line for line in lines), lines


def test_no_peer_is_asked_for_a_blob_whose_chunks_have_no_digests(root, nodes, meet):
    asker, peer = nodes
    layer = asker.layer_of(content := new_content(MIB))
    packed = pack(layer)
    Directory(root).upload_pieces(f"blobs/{packed.name}", packed.pieces(), packed.size)
    with running_front(peer.address) as front:
        meet(asker, front.host)
        remote.link(fetching.Blob(Directory(root).place(f"blobs/{packed.name}"), packed.digest, packed.size), layer)
        with asker.device(layer, writable=False) as (_, fd):
            assert os.pread(fd, MIB, 0) == content
        assert front.served == []


def test_only_a_fresh_signature_of_that_very_range_is_served(nodes, published):
    def status(wanted, signed=None, secret=SECRET, age=0):
        authorization = (signed or wanted).authorization(secret, int(time.time()) - age) if secret else "none"
        headers = {"Range": f"bytes={wanted.offset}-{wanted.offset + wanted.size - 1}", "Authorization": authorization}
        return httpx.get(
            f"http://{nodes[0].address}/v1/blobs/{wanted.digest}/{wanted.blob_size}", headers=headers, timeout=60
        ).status_code

    wanted = Wanted(published.packed.digest, published.packed.size, 5000, 100, may_load=True)
    assert status(wanted) == 206
    assert status(wanted, secret=None) == status(wanted, secret=b"wrong") == 401
    assert status(wanted, age=2 * CLOCKS_APART_SECONDS_MAX) == status(wanted._replace(offset=0), wanted) == 401
    assert status(wanted._replace(size=RANGE_BYTES_MAX + 1)) == status(wanted._replace(digest="peers.json")) == 400
    assert status(wanted._replace(offset=1 << 40)) == status(wanted._replace(digest=f"sha256:{'0' * 64}")) == 504


def test_a_port_in_use_is_named(root, nodes, meet):
    first, second = nodes
    meet(first)
    with pytest.raises(errors.Conflict, match=r"p2p\.listen_addr"):
        fetching.ask(second.home, fetching.Meet(first.address, (), SECRET, str(root), 1))
