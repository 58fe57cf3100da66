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


def model_in(form: Data) -> str | None:
    span = _model_span(form)
    return span and bytes(form[span[0] : span[1]]).decode(errors="replace")


def with_model(form: Data, model: str) -> Data | None:
    """Replace a form's `model` field, or return None if it has none."""
    span = _model_span(form)
    return span and chained(form[: span[0]], model.encode(), form[span[1] :])


def _model_span(form: Data) -> tuple[int, int] | None:
    starts = range(0, len(form), _WINDOW_BYTES)
    for start in (*starts[:1], *reversed(starts[1:])):  # clients usually put their fields before or after the files
        window = bytes(form[start : start + _WINDOW_BYTES + _LONGEST_FIELD_BYTES])
        if b"model" in window and (found := _MODEL_FIELD.search(window)):
            return start + found.start(1), start + found.end(1)
    return None
