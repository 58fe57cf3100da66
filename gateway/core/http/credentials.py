"""Recognises credentials. Every vendor names its own header, so they are known by the words in the name."""

import re
from functools import lru_cache

_SECRET = re.compile(
    rb"((^|[-_])(auth\w*|cookie2?|(api|access)?key|bearer|jwt|oidc|signature)|token|secret(key)?|password|credentials?)"
    rb"($|[-_])"
)
_NO_SECRET = re.compile(rb"(idempotency|routing|cache|partition|shard|affinity|websocket)[-_]key|(page|next)-token")
_PARAMETER = re.compile(r"(api[-_]?key|access[-_]?token|subscription-key)=", re.IGNORECASE)


@lru_cache(1024)
def is_credential(header_name: bytes) -> bool:
    """Return whether a header, named in lower case, carries a credential."""
    return _SECRET.search(header_name) is not None and _NO_SECRET.search(header_name) is None


def without_credentials(query: str) -> str:
    """Remove credentials from a query. A parameter named `key` or `token` stays, as it is as likely to be data."""
    return "&".join(pair for pair in query.split("&") if not _PARAMETER.match(pair))
