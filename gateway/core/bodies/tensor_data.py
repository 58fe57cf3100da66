"""Turns the outputs of a KServe answer in JSON into the raw bytes that its gRPC form carries."""

import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

# fmt: off
_FORMATS = {
    "BOOL": "?", "UINT8": "B", "UINT16": "H", "UINT32": "I", "UINT64": "Q", "INT8": "b", "INT16": "h", "INT32": "i",
    "INT64": "q", "FP16": "e", "FP32": "f", "FP64": "d",
}
# fmt: on


class Tensor(NamedTuple):
    name: str
    datatype: str
    shape: list[int]
    raw: bytes


def check_answer(answer: Any) -> None:
    """Raises ValueError, with what is wrong, unless gRPC can carry all of it."""
    if not (isinstance(answer, dict) and isinstance(answer.get("outputs"), list)):
        raise ValueError("it has no list `outputs`")
    _check_keys(answer, {"model_name", "model_version", "id", "outputs"})
    for output in answer["outputs"]:
        tensor_of(output)
        _check_keys(output, {"name", "datatype", "shape", "data"})


def _check_keys(part: dict[str, Any], known: set[str]) -> None:
    if unknown := part.keys() - known - {"parameters"}:
        raise ValueError(f"that has no field {min(unknown)!r}")
    parameters = part.get("parameters", {})
    if not (isinstance(parameters, dict) and all(map(_is_a_parameter, parameters.values()))):
        raise ValueError("each of its `parameters` must be a text, a number, true or false")


def _is_a_parameter(value: object) -> bool:
    return isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 1 << 63)


def tensor_of(output: Any) -> Tensor:
    match output:
        case {"name": str(name), "datatype": str(datatype), "shape": list(shape), "data": list(data)}:
            values = list(_flat(data))
        case _:
            raise ValueError("each output needs a name, a datatype, and lists for its shape and data")
    if not all(type(size) is int and 0 <= size < 1 << 63 for size in shape) or math.prod(shape) != len(values):
        raise ValueError(f"output {name!r} has {len(values)} values, which is not its shape")
    if datatype != "BYTES" and datatype not in _FORMATS:
        raise ValueError(f"the datatype of output {name!r} is not one of {', '.join(_FORMATS)} and BYTES")
    try:
        return Tensor(name, datatype, shape, _packed(datatype, values))
    except (struct.error, OverflowError, TypeError):
        raise ValueError(f"output {name!r} has a value that is not of type {datatype}") from None


def _packed(datatype: str, values: list[Any]) -> bytes:
    if datatype == "BYTES":
        return b"".join(struct.pack("<I", len(text)) + text for text in map(str.encode, values))
    if datatype == "BOOL" and not all(value in (0, 1) for value in values):
        raise TypeError
    return struct.pack(f"<{len(values)}{_FORMATS[datatype]}", *values)


def _flat(data: list[Any]) -> Iterator[Any]:
    for item in data:
        yield from _flat(item) if isinstance(item, list) else (item,)
