"""Recognises credentials. Every vendor names its own header, so they are known by the words in the name."""

import re
from functools import lru_cache

from gateway.core.http import headers as h

_SECRET = re.compile(
    rb"((^|[-_])(auth\w*|cookie2?|(api|access)?key|bearer|jwt|oidc|signature)|token|secret(key)?|password|credentials?)"
    rb"($|[-_])"
)
_NO_SECRET = re.compile(rb"(idempotency|routing|cache|partition|shard|affinity|websocket)[-_]key|(page|next)-token")
_SUBPROTOCOLS, _SECRET_SUBPROTOCOL = b"sec-websocket-protocol", re.compile(rb"api[-_]?key\.|bearer\.", re.IGNORECASE)
_PARAMETER = re.compile(r"(api[-_]?key|access[-_]?token|subscription-key)=", re.IGNORECASE)


@lru_cache(1024)
def is_credential(header_name: bytes) -> bool:
    """Return whether a header, named in lower case, carries a credential."""
    return _SECRET.search(header_name) is not None and _NO_SECRET.search(header_name) is None


def without_credentials(query: str) -> str:
    """Remove credentials from a query. A parameter named `key` or `token` stays, as it is as likely to be data."""
    return "&".join(pair for pair in query.split("&") if not _PARAMETER.match(pair))


def without_secret_subprotocols(headers: h.Headers) -> h.Headers:
    """A browser can set no header on a handshake, so it offers its key as a subprotocol: openai-insecure-api-key.KEY"""
    offered = (each.strip() for value in h.every(headers, _SUBPROTOCOLS) for each in value.split(b","))
    kept = b", ".join(each for each in offered if not _SECRET_SUBPROTOCOL.search(each))
    return h.without(headers, (_SUBPROTOCOLS,)) + [(_SUBPROTOCOLS, kept)] * bool(kept)
