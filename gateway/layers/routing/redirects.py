"""Keeps redirects on the gateway. An upstream knows only its own, private address."""

import re
from urllib.parse import urlsplit

from gateway.core import ENTRY, Call, Reply, Service
from gateway.core.http import headers as h
from gateway.layers.site import Site
from gateway.plan.schema.values import DNS

_LOCATION = b"location"
_TARGET = re.compile(r"(?:(?P<scheme>https?:)?//(?P<host>[^/?#]+)|(?=/))[/\\]*(?P<rest>.*)", re.IGNORECASE)
_PREFIX = re.compile(r"(/[\w.~%-]+)*", re.ASCII)
_USUAL_PORT = re.compile(r":(80|443)$")


def redirects(site: Site) -> Service:
    inner, protocol = site.inner(), site.protocol
    upstreams = [site.shared.plan.upstreams[route.upstream] for route in site.stage.routes]
    planned_urls = [url.removeprefix(DNS) for each in upstreams for url in each.all_urls]
    planned_hosts = [value for each in upstreams for name, value in each.headers.items() if name.lower() == "host"]

    def on_gateway(call: Call, location: str) -> str | None:
        """The location as a path on the gateway, or None if it points elsewhere."""
        urls = [*(each.replica for each in reversed(call.context.attempts)), *planned_urls]
        target = _TARGET.fullmatch(location)
        own_hosts = map(_host, [*planned_hosts, *(urlsplit(url).netloc for url in urls)])
        if target is None or (target["host"] and _host(target["host"]) not in own_hosts):
            return None
        path = f"/{target['rest']}"
        if call.context.stage == ENTRY:  # an application is told its prefix, and may have put it in already
            prefix = (h.first(call.request.headers, h.FORWARDED_PREFIX) or b"").decode("latin-1").rstrip("/")
            needs_it = _PREFIX.fullmatch(prefix) and not path.startswith(f"{prefix}/")
            return None if not target["host"] else prefix + path if needs_it else path
        if (target["scheme"] or "").lower() == "https:" and not any(url.startswith("https:") for url in urls):
            return None  # the gateway would ask in plain again, and be sent there again
        if call.request.prefix and path.startswith(f"{call.request.prefix}/"):  # it has been told its prefix
            return path
        below = (protocol.path_below(url, path) for url in urls)
        return next((call.request.prefix + each for each in below if each is not None), None)

    async def redirected(call: Call) -> Reply:
        reply = await inner(call)
        location = None if reply.status == 200 else h.first(reply.headers, _LOCATION)  # a redirect's, or a 201's
        if location and (moved := on_gateway(call, location.decode("latin-1"))):
            reply.headers = h.replaced(reply.headers, _LOCATION, moved.encode("latin-1"))
        return reply

    return redirected


def _host(netloc: str) -> str:
    return _USUAL_PORT.sub("", netloc.lower())
