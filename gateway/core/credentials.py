"""Which headers prove who is calling. Every vendor names its own, so they are known by the words in the name."""

import re
from functools import lru_cache

_SECRET = re.compile(
    rb"(^|[-_])(auth\w*|cookie2?|(api|access|secret)?(key|token)|secret|password|credentials?|jwt|signature)($|[-_])"
)
_NO_SECRET = re.compile(rb"(idempotency|routing|cache|partition|shard|session|affinity|websocket)[-_]key")


@lru_cache(1024)
def is_credential(header_name: bytes) -> bool:
    """The name is in lower case."""
    return _SECRET.search(header_name) is not None and _NO_SECRET.search(header_name) is None
