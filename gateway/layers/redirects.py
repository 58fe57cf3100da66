"""Keeps an application's redirects on the entry route. It knows only its own, private address."""

import re
from urllib.parse import urlsplit

from gateway.core import headers as h
from gateway.core.call import Call, Service
from gateway.core.reply import Reply
from gateway.plan.values import DNS

_LOCATION = b"location"
_ABSOLUTE = re.compile(rb"https?://([^/?#]+)/*(.*)", re.IGNORECASE)
_PREFIX = re.compile(rb"(/[\w.~%-]+)*")


def redirects(inner: Service, urls: list[str]) -> Service:
    planned = {urlsplit(url.removeprefix(DNS)).netloc for url in urls}

    async def redirected(call: Call) -> Reply:
        reply = await inner(call)
        target = _ABSOLUTE.fullmatch(h.first(reply.headers, _LOCATION) or b"")
        if target and h.as_text(target[1]) in planned | {urlsplit(each.replica).netloc for each in call.trace.attempts}:
            prefix, path = (h.first(call.headers, h.FORWARDED_PREFIX) or b"").rstrip(b"/"), b"/" + target[2]
            needs_it = _PREFIX.fullmatch(prefix) and not path.startswith(prefix + b"/")
            reply.headers = h.replaced(reply.headers, _LOCATION, prefix + path if needs_it else path)
        return reply

    return redirected
