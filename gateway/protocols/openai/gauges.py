"""Reads a model server's own load from its /metrics. Only a few lines are parsed, however long the page is."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

_MAX_SERIES, _LONGEST_LINE = 64, 2048  # of one gauge, which has a series for each engine. Chosen to bound the parsing.
_MOST_REQUESTS = 100_000  # chosen: far more than a server holds


class _Names(NamedTuple):
    waiting: bytes
    running: bytes
    kv_cache: bytes
    least_interval_s: float = 0.0


_SERVERS = (
    _Names(b"vllm:num_requests_waiting", b"vllm:num_requests_running", b"vllm:kv_cache_usage_perc"),
    _Names(b"sglang:num_queue_reqs", b"sglang:num_running_reqs", b"sglang:token_usage"),
    # llama-server notices that an unstreamed call's caller has left only after a quiet second, which a reading ends.
    _Names(b"llamacpp:requests_deferred", b"llamacpp:requests_processing", b"llamacpp:kv_cache_usage_ratio", 2.0),
)


class Gauges(NamedTuple):
    waiting: float
    running: float
    kv_cache: float  # the share in use; 0 if the server does not say
    least_interval_s: float  # between two readings


def gauges_in(page: bytes) -> Gauges | None:
    """None if the page has none that are known, or if any of them makes no sense."""
    page = b"\n" + page
    for names in _SERVERS:
        try:
            if not (waiting := _values(page, names.waiting)):
                continue
            running, kv_cache = _values(page, names.running), _values(page, names.kv_cache)
        except Exception:  # the parser does not say what it raises, and raises several kinds
            return None
        are_counts = running and all(0 <= each <= _MOST_REQUESTS for each in waiting + running)
        if not (are_counts and all(0 <= each <= 1 for each in kv_cache)):
            return None
        return Gauges(math.fsum(waiting), math.fsum(running), min(kv_cache, default=0), names.least_interval_s)
    return None


def _values(page: bytes, name: bytes) -> list[float]:
    lines = (line for line in islice(_lines(page, name), 4 * _MAX_SERIES) if line[len(name) :][:1] in (b"{", b" "))
    text = b"\n".join(islice(lines, _MAX_SERIES)).decode()
    return [sample.value for family in text_string_to_metric_families(text) for sample in family.samples]


def _lines(page: bytes, name: bytes) -> Iterator[bytes]:
    at = 0
    while at := page.find(b"\n" + name, at) + 1:
        yield page[at : at + _LONGEST_LINE].partition(b"\n")[0]
