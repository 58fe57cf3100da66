"""Carries calls to upstreams."""

from gateway.transport.transport import Transport

__all__ = ["Transport"]
