"""Authenticates callers by the plan's keys."""

import hashlib
import hmac
from ipaddress import ip_address

from gateway.core.failures import Rejected
from gateway.core.http import headers as h
from gateway.plan.schema.access import Auth
from gateway.plan.schema.plan import Plan


class Keys:
    def __init__(self, planned: Auth) -> None:
        self.open = planned.open
        # Digests, so that not even a key's length shows in the time that a comparison takes.
        self._digests = [hashlib.sha256(key.encode()).digest() for key in planned.keys_]

    def check(self, headers: h.Headers) -> None:
        given, digest = h.first(headers, h.GATEWAY_KEY), digest_of(headers)
        if not sum(hmac.compare_digest(digest, known) for known in self._digests):
            cause = "The X-Gateway-Key is not known." if given else "This gateway needs a key, sent as X-Gateway-Key."
            raise Rejected(401, "invalid_key", cause)


def digest_of(headers: h.Headers) -> bytes:
    return hashlib.sha256((h.first(headers, h.GATEWAY_KEY) or b"").strip()).digest()


def exposure(plan: Plan, host: str) -> str | None:
    """Return a warning if other machines can call the gateway without a key."""
    if plan.auth is not None or ip_address(host).is_loopback:
        return None
    return f"Warning: anyone who can reach {host} can call every stage, since the plan has no `auth.keys`."
