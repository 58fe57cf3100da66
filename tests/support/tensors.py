"""Triton's wire format, written apart from the gateway's own."""

import json

LENGTH = "inference-header-content-length"


def framed(head, binary):
    text = json.dumps(head).encode()
    return text + binary, {LENGTH: len(text), "content-type": None}


def unframed(message):
    """Of a request as the upstream saw it, or of a response."""
    length = int(message.header(LENGTH) or len(message.body))
    return json.loads(message.body[:length]), message.body[length:]
