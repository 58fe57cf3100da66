"""The upstream protocols. They parse and build requests and answers, and do no I/O."""

from gateway.core import WireProtocol
from gateway.protocols.http.protocol import HttpProtocol
from gateway.protocols.openai.protocol import OpenAI
from gateway.protocols.qdrant.protocol import Qdrant
from gateway.protocols.triton.protocol import Triton

PROTOCOLS: dict[str, HttpProtocol] = {
    "grpc": HttpProtocol(),  # only to refuse HTTP calls
    "http": HttpProtocol(),
    "openai": OpenAI(),
    "qdrant": Qdrant(),
    "triton": Triton(),
}

_TELLING_PARTS = {"/v2/models/": "triton", "/collections/": "qdrant", "/v1/": "openai", "/api/": "openai"}


def protocol_of(kind: str, wire: WireProtocol) -> HttpProtocol:
    if wire is WireProtocol.GRPC:
        from gateway.protocols.grpc import GRPC_PROTOCOLS

        return GRPC_PROTOCOLS[kind]
    return PROTOCOLS[kind]


def likely_protocol(path: str, wire: WireProtocol) -> HttpProtocol:
    """Guess the protocol of a call that names no known stage, so that its client can still read the refusal."""
    if wire is WireProtocol.GRPC:
        return protocol_of("grpc", wire)
    return PROTOCOLS[next((kind for part, kind in _TELLING_PARTS.items() if part in path), "http")]
