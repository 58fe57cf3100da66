"""Keeps a caller from setting its own priority in a request whose JSON the gateway cannot edit."""

import re

from gateway.core import Request, Trace
from gateway.core.bodies.chunks import Data
from gateway.core.failures import Rejected

# Any letter of a key may be written as an escape. A list or an object there is some tool's schema.
_KEY = b"".join(rb"(?:%c|\\u00(?i:%x))" % (letter, letter) for letter in b"priority")
_PRIORITY = re.compile(rb'"%b"\s*:\s*[^\s\[{]' % _KEY)


def pass_unedited(request: Request, json_part: Data, trace: Trace, *, guards_priority: bool) -> Request:
    """Return the request as it is, or raise Rejected if it may state a priority. `json_part` is empty if unreadable."""
    is_known = bool(json_part) or not request.upload.size
    is_searchable = is_known and isinstance(json_part, bytes) and b"\0" not in json_part[:4]  # a NUL means UTF-16 or 32
    if guards_priority and (not is_searchable or _PRIORITY.search(bytes(json_part))):
        cause = "The plan sets this call's priority, but the request may state its own and cannot be edited."
        fix = "Send valid JSON, uncompressed or as gzip."
        raise Rejected(400, "priority_not_editable", f"{cause} {fix}")
    trace.decide("not_forwarded", "the request's JSON cannot be edited")
    return request
