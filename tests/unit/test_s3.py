"""What the S3 client sends, and what it makes of the answers that stores are documented to give."""

import re

import pytest

from agentenv.errors import Forbidden, Unavailable
from agentenv.storage import garbage
from agentenv.storage.objects import Bucket
from agentenv.storage.repository import Repository
from agentenv.storage.s3 import open_store
from agentenv.storage.settings import OssConfig
from tests.remote_layers import running_front


def config_of(endpoint, bucket="b", style=None):
    return OssConfig(endpoint, bucket, "r", access_key_id="id", access_key_secret="hush", addressing_style=style)


def refusal(status, code):
    return status, {}, f"<Error><Code>{code}</Code><Token-0>hush</Token-0></Error>".encode()


@pytest.fixture
def store(tmp_path):
    """Makes a repository whose every request is answered by a function."""
    with running_front(None) as front:

        def answered_by(answer):
            def intercept(request):
                request.body = request.rfile.read(int(request.headers.get("Content-Length", 0)))
                return answer(request)

            front.intercept = intercept
            return Repository(Bucket(config_of(f"http://{front.host}")), tmp_path, shared=True)

        yield answered_by


@pytest.mark.parametrize(
    ("endpoint", "bucket", "style", "expected"),
    [
        ("https://s3.eu-west-1.amazonaws.com", "b", None, "https://b.s3.eu-west-1.amazonaws.com"),
        ("https://s3.eu-west-1.amazonaws.com", "a.b", None, "https://s3.eu-west-1.amazonaws.com"),
        ("https://b.store.example/", "b", None, "https://b.store.example"),
        ("HTTP://store.example:9000", "b", None, "http://store.example:9000"),
        ("https://store.example", "b", "virtual", "https://b.store.example"),
        ("https://s3.amazonaws.com", "b", "path", "https://s3.amazonaws.com"),
    ],
)
def test_the_addressing_style_is_detected_or_chosen(endpoint, bucket, style, expected):
    assert expected in open_store(config_of(endpoint, bucket, style)).config.values()


def test_the_environment_does_not_lead_to_another_store(store, monkeypatch):
    with running_front(None) as other:
        other.intercept = lambda _: refusal(403, "AccessDenied")
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://{other.host}")
        assert store(lambda _: refusal(404, "NoSuchKey")).objects.get("some") is None


def test_one_object_is_deleted_by_a_plain_delete(store):
    seen = []
    store(lambda request: seen.append((request.command, request.path)) or (204, {}, b"")).objects.delete("a/b")
    assert seen == [("DELETE", "/b/a/b")]


@pytest.mark.parametrize(
    ("status", "code", "kind", "words"),
    [
        (403, "RequestTimeTooSkewed", Forbidden, "clock"),
        (403, "InvalidAccessKeyId", Forbidden, "InvalidAccessKeyId"),
        (400, "ExpiredToken", Unavailable, "renew the credentials"),
        (404, "NoSuchBucket", Unavailable, "no such bucket"),
    ],
)
def test_an_error_names_its_cause_and_quotes_nothing_else(store, status, code, kind, words):
    with pytest.raises(kind, match=words) as raised:
        store(lambda _: refusal(status, code)).objects.get("some")
    assert "hush" not in str(raised.value)


def test_a_store_that_has_no_conditional_writes_is_told_so(store):
    def answer(request):
        return refusal(400, "NotImplemented") if "If-None-Match" in request.headers else (200, {"ETag": '"1"'}, b"")

    with pytest.raises(Unavailable, match="If-Match and If-None-Match"):
        store(answer).check_conditional_writes()


def test_a_first_write_that_meets_a_conflict_is_made_again(store):
    writes = []

    def answer(request):
        if request.command == "PUT":
            writes.append(request.body)
        if len(writes) > 1:
            return 200, {"ETag": '"1"'}, writes[1]
        return refusal(409, "ConditionalRequestConflict") if request.command == "PUT" else refusal(404, "NoSuchKey")

    assert store(answer).identify().encode() in writes[1]


def test_objects_that_stand_for_folders_are_ignored(store):
    def answer(request):
        folder = re.search("prefix=([a-z]+)", request.path)[1]
        marker = f"<Key>{folder}/</Key><Size>0</Size><LastModified>2025-01-01T00:00:00Z</LastModified>"
        return 200, {}, f"<ListBucketResult><Contents>{marker}</Contents></ListBucketResult>".encode()

    assert garbage.collect(store(answer), dry_run=False) == garbage.Report({}, {}, {})
