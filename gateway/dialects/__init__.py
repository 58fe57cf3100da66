"""What each protocol means: bytes in, bytes out, no I/O."""

from gateway.dialects.http import Dialect
from gateway.dialects.openai import OpenAI
from gateway.dialects.qdrant import Qdrant
from gateway.dialects.triton import Triton

DIALECTS: dict[str, Dialect] = {"http": Dialect(), "openai": OpenAI(), "qdrant": Qdrant(), "triton": Triton()}

_TELLING_PARTS = {"/v2/models/": "triton", "/collections/": "qdrant", "/v1/": "openai", "/api/": "openai"}


def likely_dialect(path: str) -> Dialect:
    """For a call that names no known stage, so that its client can still read the refusal."""
    return DIALECTS[next((kind for part, kind in _TELLING_PARTS.items() if part in path), "http")]
