"""The only place that knows the upstream HTTP client.

It uses aiohttp's pools, TLS and parser, but not its session: that costs more than all of the layers together, in
redirects, cookies, default headers and resending that a proxy has to switch off again.
"""

from gateway.transport.connections import Transport

__all__ = ["Transport"]
