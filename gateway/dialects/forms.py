"""Multipart forms, as sent for transcription and image edits."""

import re

from gateway.core import headers as h
from gateway.core.chunks import Data, chained

_MODEL_FIELD = re.compile(
    rb'(?i)\r\ncontent-disposition: *form-data; *name="?model"?\r\n(?:[^\r]+\r\n){0,4}\r\n([^\r]*)\r\n'
)
_END_BYTES = 512 << 10


def is_form(headers: h.Headers) -> bool:
    return h.media_type(headers) == b"multipart/form-data"


def with_model(form: Data, model: str) -> Data | None:
    """None if it has no such field. Clients put their fields before or after the files, so only the ends are read."""
    for start in (0, max(len(form) - _END_BYTES, 0)):
        if found := _MODEL_FIELD.search(bytes(form[start : start + _END_BYTES + 1024])):
            return chained(form[: start + found.start(1)], model.encode(), form[start + found.end(1) :])
    return None
