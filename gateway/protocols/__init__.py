"""The upstream protocols. They parse and build requests and answers, and do no I/O."""

from gateway.protocols.http.protocol import HttpProtocol
from gateway.protocols.openai.protocol import OpenAI
from gateway.protocols.qdrant.protocol import Qdrant
from gateway.protocols.triton.protocol import Triton

PROTOCOLS: dict[str, HttpProtocol] = {
    "http": HttpProtocol(),
    "openai": OpenAI(),
    "qdrant": Qdrant(),
    "triton": Triton(),
}

_TELLING_PARTS = {"/v2/models/": "triton", "/collections/": "qdrant", "/v1/": "openai", "/api/": "openai"}


def likely_protocol(path: str) -> HttpProtocol:
    """Guess the protocol of a call that names no known stage, so that its client can still read the refusal."""
    return PROTOCOLS[next((kind for part, kind in _TELLING_PARTS.items() if part in path), "http")]
