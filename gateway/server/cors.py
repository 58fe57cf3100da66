"""Handles CORS for every upstream, so that a page can also read fallbacks and the gateway's own errors."""

from gateway.core import Outcome, Reply
from gateway.core.failures import Rejected
from gateway.core.http import headers as h
from gateway.plan.schema.access import Cors

_EXPOSE = b"access-control-expose-headers"
_EXPOSED = (h.OUTCOME, h.DECISIONS, h.REMAINING, h.BUDGET_ID, b"server-timing, age, retry-after, x-should-retry")
_NOT_AMONG = "This origin is not among the plan's cors.origins."
_MAX_AGE_S = b"600"  # chosen: few preflights, and yet an edit of the origins soon takes effect


class CorsPolicy:
    def __init__(self, planned: Cors) -> None:
        self._origins = {origin.encode() for origin in planned.origins}
        self._credentials = [(b"access-control-allow-credentials", b"true")] * planned.credentials

    def preflight(self, request: h.Headers) -> Reply:
        vary = (b"vary", b"origin, access-control-request-method, access-control-request-headers")
        if not (allowing := self._allowing(request)):
            cause = _NOT_AMONG.encode()
            about = [(h.CONTENT_TYPE, b"text/plain"), (h.CONTENT_LENGTH, b"%d" % len(cause))]
            return Reply(403, [vary, *about, (h.OUTCOME, Outcome.REJECTED.encode())], cause)
        asked = {
            b"access-control-allow-methods": h.first(request, b"access-control-request-method"),
            b"access-control-allow-headers": b", ".join(h.every(request, b"access-control-request-headers")),
            b"access-control-max-age": _MAX_AGE_S,
        }
        return Reply(204, [vary, *allowing, *((name, value) for name, value in asked.items() if value)])

    def check_handshake(self, request: h.Headers) -> None:
        """Refuse a WebSocket from another page. A browser asks nobody before it opens one."""
        origin = h.first(request, b"origin")
        is_own = origin is None or origin.partition(b"://")[2] == h.first(request, b"host")
        if not (is_own or self._allowing(request)):
            raise Rejected(403, "origin_refused", _NOT_AMONG)

    def without_allowed_origin(self, request: h.Headers) -> h.Headers:
        """Remove an allowed `Origin`, for an upstream that would check it again by its own list."""
        return h.without(request, (b"origin",)) if self._allowing(request) else request

    def applied(self, response: h.Headers, request: h.Headers) -> h.Headers:
        """Replace the upstream's CORS headers with the plan's. Headers that the upstream exposes stay exposed."""
        headers = [(name, value) for name, value in response if not name.startswith(b"access-control-")]
        if not any(b"origin" in value.lower() for value in h.every(headers, b"vary")):
            headers.append((b"vary", b"origin"))
        if allowing := self._allowing(request):
            headers += [*allowing, (_EXPOSE, b", ".join([*_EXPOSED, *h.every(response, _EXPOSE)]))]
        return headers

    def _allowing(self, request: h.Headers) -> h.Headers:
        origin = b"*" if b"*" in self._origins else h.first(request, b"origin") or b""
        return [(b"access-control-allow-origin", origin), *self._credentials] if origin in self._origins else []
