"""Batches Triton's infer requests along the first dimension of every tensor, as JSON or binary."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

from gateway.core import Reply, Request
from gateway.core.bodies.body import Body, Document
from gateway.protocols.batchable import Batchable
from gateway.protocols.generation.answer import MALFORMED
from gateway.protocols.triton.tensors import Frame, unpack

_SIZE = "binary_data_size"
_BYTES_PER_ELEMENT = {
    **dict.fromkeys(("BOOL", "UINT8", "INT8"), 1),
    **dict.fromkeys(("UINT16", "INT16", "FP16", "BF16"), 2),
    **dict.fromkeys(("UINT32", "INT32", "FP32"), 4),
    **dict.fromkeys(("UINT64", "INT64", "FP64"), 8),
}
# These are walked one by one, on the event loop.
_MAX_TENSORS, _MAX_DIMENSIONS, _MAX_PIECES = 64, 8, 8192


class _Tensor(NamedTuple):
    about: Document  # all but its data and first dimension
    rows: list[Any]  # each is a list of values, or bytes


class Inference(Batchable):
    def __init__(self, request: Request, frame: Frame) -> None:
        self._frame, self._tensors = frame, _tensors_of(frame, "inputs")
        (size,) = {len(tensor.rows) for tensor in self._tensors}
        options = {key: value for key, value in frame.head.items() if key not in ("id", "inputs")}
        super().__init__(request, [options, [tensor.about for tensor in self._tensors]], size)

    @classmethod
    def of(cls, request: Request) -> Self | None:
        """Parse a request, or return None if a tensor does not fit its shape and would shift other callers' rows."""
        frame = None if request.body is None else unpack(request.headers, request.body)
        try:
            return cls(request, frame) if frame and isinstance(frame.head.get("id", ""), str) else None
        except MALFORMED:
            return None

    @classmethod
    def joined(cls, members: Sequence[Self]) -> Request:
        first = members[0]
        tensors = [
            _Tensor(same[0].about, [row for tensor in same for row in tensor.rows])
            for same in zip(*(member._tensors for member in members), strict=True)
        ]
        headers, raw = _framed(first._frame, "inputs", tensors, None).packed(first.request.headers)
        return replace(first.request, headers=headers, body=Body(raw))

    @classmethod
    def split(cls, members: Sequence[Self], reply: Reply) -> list[Reply]:
        frame = unpack(reply.headers, Body(reply.body)) or Frame({})
        tensors, starts = _tensors_of(frame, "outputs"), [0, *accumulate(member.size for member in members)]
        if {len(tensor.rows) for tensor in tensors} != {starts[-1]}:
            raise ValueError("The outputs do not have a row for each input.")
        replies = []
        for member, start in zip(members, starts, strict=False):
            own = [_Tensor(tensor.about, tensor.rows[start : start + member.size]) for tensor in tensors]
            framed = _framed(frame, "outputs", own, member._frame.head.get("id"))
            headers, body = framed.packed(reply.headers)
            replies.append(Reply(reply.status, headers, bytes(body)))
        return replies


def _tensors_of(frame: Frame, key: str) -> list[_Tensor]:
    tensors, binary = [], memoryview(bytes(frame.binary or b""))
    if len(frame.head[key]) > _MAX_TENSORS or sum(map(_pieces, frame.head[key])) > _MAX_PIECES:
        raise ValueError("It would take too long to take apart.")
    for tensor in frame.head[key]:
        count, *rest = tensor["shape"]
        about = {name: value for name, value in tensor.items() if name != "data"} | {"shape": rest}
        if _SIZE not in tensor.get("parameters", {}):
            rows: list[Any] = _rows(_flat(tensor["data"]), count, math.prod(rest))
        elif "data" in tensor or not 0 <= (size := tensor["parameters"][_SIZE]) <= len(binary):
            raise ValueError("Its binary data is not there.")
        else:
            about["parameters"] = tensor["parameters"] | {_SIZE: None}
            rows, binary = _binary_rows(binary[:size], tensor["datatype"], count, math.prod(rest)), binary[size:]
        tensors.append(_Tensor(about, rows))
    if binary:
        raise ValueError("Some of its binary data belongs to no tensor.")
    return tensors


def _pieces(tensor: Document) -> int:
    """Count a tensor's rows, or its binary strings."""
    shape: list[int] = tensor["shape"]
    if not (0 < len(shape) <= _MAX_DIMENSIONS and all(type(size) is int and size > 0 for size in shape)):
        raise ValueError("It has no rows to batch along.")
    return math.prod(shape) if tensor.get("datatype") == "BYTES" and "data" not in tensor else shape[0]


def _framed(model: Frame, key: str, tensors: list[_Tensor], request_id: str | None) -> Frame:
    listed, parts = [], []
    for about, rows in tensors:
        tensor = about | {"shape": [len(rows), *about["shape"]]}
        if isinstance(rows[0], list):
            tensor["data"] = [value for row in rows for value in row]
        else:
            parts += rows
            tensor["parameters"] = about["parameters"] | {_SIZE: sum(map(len, rows))}
        listed.append(tensor)
    head = {name: value for name, value in model.head.items() if name != "id"} | {key: listed}
    return Frame(head | ({"id": request_id} if request_id else {}), None if model.binary is None else b"".join(parts))


def _flat(data: list[Any]) -> list[Any]:
    if not isinstance(data, list):
        raise TypeError("Its data is not a list.")
    while (kinds := set(map(type, data))) == {list}:
        data = [value for part in data for value in part]
    if list in kinds:
        raise ValueError("Its data is nested unevenly.")
    return data


def _rows(values: Any, count: int, width: int) -> list[Any]:
    if len(values) != count * width:
        raise ValueError("Its data does not fill its shape.")
    return [values[start : start + width] for start in range(0, len(values), width)]


def _binary_rows(raw: memoryview, datatype: str, count: int, width: int) -> list[Any]:
    if datatype != "BYTES":
        return _rows(raw, count, width * _BYTES_PER_ELEMENT[datatype])
    ends = [0]
    for _ in range(count * width):  # each has its length before it
        ends.append(ends[-1] + 4 + int.from_bytes(raw[ends[-1] : ends[-1] + 4], "little"))
    if ends[-1] != len(raw):
        raise ValueError("Its strings do not fill its data.")
    return [raw[ends[row * width] : ends[(row + 1) * width]] for row in range(count)]
