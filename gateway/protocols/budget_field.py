"""The `x_budget` field, in which an answer's body says what the gateway did to it."""

from gateway.core.bodies.body import Document, dump

NOTE_KEY = "x_budget"
# Each is merged into an answer.
SKIPPED: Document = {NOTE_KEY: {"fallback": "skip"}}
STATIC: Document = {NOTE_KEY: {"fallback": "static"}}


def with_note(raw: bytes, note: Document) -> bytes:
    """Add a note to a JSON object without parsing it. Any other body has no place for one, and stays as it is."""
    text = raw.strip()
    if not (text.startswith(b"{") and text.endswith(b"}")):
        return raw
    members = text[:-1].rstrip()
    return members + b"," * (members != b"{") + dump(note)[1:]
