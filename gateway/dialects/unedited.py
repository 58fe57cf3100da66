"""For a request whose JSON is too large or too strange to edit, although its priority must be the gateway's."""

import re

from gateway.core.call import Call
from gateway.core.failures import Rejected

# Any letter of a key may be written as an escape. A list or an object there is some tool's schema.
_KEY = b"".join(rb"(?:%c|\\u00(?i:%x))" % (letter, letter) for letter in b"priority")
_PRIORITY = re.compile(rb'"%b"\s*:\s*[^\s\[{]' % _KEY)


def pass_unedited(call: Call, json_part: bytes | None, *, guards_priority: bool) -> Call:
    """`json_part` is None if even that cannot be read."""
    if guards_priority and (json_part is None or b"\0" in json_part[:4] or _PRIORITY.search(json_part)):
        cause = "The plan sets this call's priority, but the request may state its own and cannot be edited."
        fix = "Leave `priority` out and send uncompressed UTF-8, or keep its JSON valid and under 1 MB."
        raise Rejected(400, "priority_not_editable", f"{cause} {fix}")
    call.trace.decide("not_forwarded", "the request's JSON cannot be edited")
    return call
