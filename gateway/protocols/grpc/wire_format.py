"""Finds the top-level fields of a protobuf message without copying them, which the library cannot do."""

_MAX_FIELDS = 4096  # chosen: a few milliseconds' work
_VARINT, _WITH_LENGTH, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}  # the wire types


def top_level_fields(raw: bytes) -> list[tuple[int, memoryview]] | None:
    """Each field's number and bytes. None if the message is broken or unusual, which is left to the library."""
    fields, view, at = list[tuple[int, memoryview]](), memoryview(raw), 0
    try:
        while at < len(raw) and len(fields) < _MAX_FIELDS:
            tag, end = _varint(raw, at)
            number, wire_type = divmod(tag, 8)
            if wire_type in (_VARINT, _WITH_LENGTH):
                value, end = _varint(raw, end)
                end += value if wire_type == _WITH_LENGTH else 0
            else:
                end += _FIXED_SIZES[wire_type]
            fields.append((number, view[at:end]))
            at = end
    except LookupError:
        return None
    return fields if at == len(raw) else None


def _varint(raw: bytes, at: int) -> tuple[int, int]:
    value = 0
    for position, byte in enumerate(raw[at : at + 10]):
        value |= (byte & 0x7F) << 7 * position
        if byte < 0x80:
            return value, at + position + 1
    raise IndexError
