"""What each protocol means: bytes in, bytes out, no I/O."""

from gateway.protocols.http.protocol import Dialect
from gateway.protocols.openai.protocol import OpenAI
from gateway.protocols.qdrant.protocol import Qdrant
from gateway.protocols.triton.protocol import Triton

DIALECTS: dict[str, Dialect] = {"http": Dialect(), "openai": OpenAI(), "qdrant": Qdrant(), "triton": Triton()}

_TELLING_PARTS = {"/v2/models/": "triton", "/collections/": "qdrant", "/v1/": "openai", "/api/": "openai"}


def likely_dialect(path: str) -> Dialect:
    """For a call that names no known stage, so that its client can still read the refusal."""
    return DIALECTS[next((kind for part, kind in _TELLING_PARTS.items() if part in path), "http")]
