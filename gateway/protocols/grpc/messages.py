"""Protobuf messages of which the gateway knows a few fields. The library keeps all others as they are."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from gateway.core import Request
from gateway.core.bodies.body import MAX_PARSED_BYTES, Body
from gateway.core.failures import Rejected
from gateway.protocols.grpc.wire_format import top_level_fields

Fields = dict[str, tuple[int, str]]  # by name: its number, and its type as a .proto file writes it
Message = Any  # its attributes exist only at run time

_Field = descriptor_pb2.FieldDescriptorProto


def declare(**messages: Fields) -> dict[str, type[Message]]:
    """Returns a class for each. A type may begin with `repeated`, or with `map` for a map from strings.

    They are proto2, whose encoding is the same, so that a field that was sent with its default value is kept.
    """
    file = descriptor_pb2.FileDescriptorProto(name="known_fields.proto")
    for name, fields in messages.items():
        _describe(file.message_type.add(name=name), fields)
    classes = message_factory.GetMessages([file], descriptor_pool.DescriptorPool())
    return {name: classes[name] for name in messages}


def _describe(message: descriptor_pb2.DescriptorProto, fields: Fields) -> None:
    for name, (number, written) in fields.items():
        label, _, kind = written.rpartition(" ")
        if label == "map":
            entry = message.nested_type.add(name=f"{name.title()}Entry", options={"map_entry": True})
            _describe(entry, {"key": (1, "string"), "value": (2, kind)})
            kind = entry.name
        field = message.field.add(name=name, number=number)
        field.label = _Field.LABEL_REPEATED if label else _Field.LABEL_OPTIONAL
        if kind.islower():
            field.type = _Field.Type.Value(f"TYPE_{kind.upper()}")
        else:
            field.type, field.type_name = _Field.TYPE_MESSAGE, kind


def parsed(kind: type[Message], body: Body | None) -> Message | None:
    """The body as a message of this kind, or None if it is not one."""
    try:
        return None if body is None else kind.FromString(_known_part(kind, bytes(body.raw))[0])
    except DecodeError:
        return None


def edited(request: Request, kind: type[Message], change: Callable[[Message], None]) -> Request:
    """Applies `change` to the request's message or, in a stream, to each. Raises Rejected if one cannot be read."""
    edit = partial(_edit, kind, change)
    if request.body is None:
        return replace(request, message_edits=(*request.message_edits, edit))
    return replace(request, body=Body(edit(bytes(request.body.raw))))


def _edit(kind: type[Message], change: Callable[[Message], None], raw: bytes) -> bytes:
    try:
        known, others = _known_part(kind, raw)
        message = kind.FromString(known)
    except DecodeError:
        raise Rejected(400, "invalid_message", "The plan edits this request, which is not valid protobuf.") from None
    change(message)
    return b"".join([message.SerializeToString(), *others])


def _known_part(kind: type[Message], raw: bytes) -> tuple[bytes, list[memoryview]]:
    """Sets the other fields of a large message aside. The library would copy its tensors, and hold up every call."""
    fields = top_level_fields(raw) if len(raw) > MAX_PARSED_BYTES else None
    if fields is None:
        return raw, []
    known = kind.DESCRIPTOR.fields_by_number
    return b"".join(span for n, span in fields if n in known), [span for n, span in fields if n not in known]
