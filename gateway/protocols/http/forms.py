"""Edits multipart forms, as sent for transcription and image edits."""

import re

from gateway.core.bodies.chunks import Data, chained
from gateway.core.http import headers as h

_MODEL_FIELD = re.compile(
    rb'\r\n(?i:content-disposition: *form-data; *name="?model"?)\r\n(?:[^\r]+\r\n){0,4}\r\n([^\r]*)\r\n'
)
_WINDOW_BYTES, _LONGEST_FIELD_BYTES = 256 << 10, 1024  # memory bound: one window is copied at a time


def is_form(headers: h.Headers) -> bool:
    return h.media_type(headers) == b"multipart/form-data"


def with_model(form: Data, model: str) -> Data | None:
    """Replace a form's `model` field, or return None if it has none."""
    starts = range(0, len(form), _WINDOW_BYTES)
    for start in (*starts[:1], *reversed(starts[1:])):  # clients usually put their fields before or after the files
        window = bytes(form[start : start + _WINDOW_BYTES + _LONGEST_FIELD_BYTES])
        if b"model" in window and (found := _MODEL_FIELD.search(window)):
            return chained(form[: start + found.start(1)], model.encode(), form[start + found.end(1) :])
    return None
