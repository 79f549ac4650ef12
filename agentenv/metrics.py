"""What the server counts as it happens. What can be read off its state is in `http/control/scrape.py`.

Every label takes its values from a fixed set: never an id, a team, or anything else that a client chooses.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import msgspec
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, disable_created_metrics

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60)


class MetricsConfig(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    access: Literal["public", "admin"] = "public"


disable_created_metrics()  # type: ignore[no-untyped-call]
REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

REQUEST_SECONDS = Histogram(
    "agentenv_http_request_duration_seconds",
    "From a request's head to its response's head.",
    ["method", "route", "route_source", "status"],
    buckets=_SECONDS,
    registry=REGISTRY,
)
REQUESTS_OPEN = Gauge("agentenv_http_requests_open", "Requests and streams that have not ended.", registry=REGISTRY)
ENDINGS = Counter("agentenv_sandbox_endings", "Sandboxes that have ended.", ["reason"], registry=REGISTRY)
POOL_TAKES = Counter("agentenv_pool_takes", "Times that a pool was asked.", ["pool", "result"], registry=REGISTRY)
ACTOR_RESTARTS = Counter(
    "agentenv_actor_restarts", "Actors that failed, and were restarted or given up.", ["actor"], registry=REGISTRY
)
LAYER_LOOKUPS = Counter(
    "agentenv_layer_cache_lookups",
    "Layers that were needed, by whether the node had them.",
    ["result"],
    registry=REGISTRY,
)
UPLOADED_BYTES = Counter("agentenv_snapshot_oss_upload_bytes", "Sent to the bucket.", ["operation"], registry=REGISTRY)
_BUCKET_SECONDS = Histogram(
    "agentenv_snapshot_oss_operation_duration_seconds",
    "The server's requests to the repository's bucket.",
    ["operation", "status"],
    buckets=_SECONDS,
    registry=REGISTRY,
)


@contextmanager
def bucket_operation(operation: str) -> Iterator[None]:
    """Times a block or, as a decorator, a blocking function."""
    began, status = time.perf_counter(), "error"
    try:
        yield
        status = "ok"
    finally:
        _BUCKET_SECONDS.labels(operation, status).observe(time.perf_counter() - began)
