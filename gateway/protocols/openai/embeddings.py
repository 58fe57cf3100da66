"""Batches requests to OpenAI's /v1/embeddings."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Self

from gateway.core import Reply, Request
from gateway.core.bodies.body import Document, dump, parse
from gateway.core.http import headers as h
from gateway.protocols.batchable import Batchable
from gateway.protocols.budget_field import NOTE_KEY


class Embeddings(Batchable):
    def __init__(self, request: Request, document: Document, inputs: list[Any]) -> None:
        options = {key: value for key, value in document.items() if key != "input"}
        super().__init__(request, [options, isinstance(inputs[0], str)], len(inputs))
        self._document, self._inputs = document, inputs

    @classmethod
    def of(cls, request: Request) -> Self | None:
        document = request.document
        if document is None or document.get("encoding_format") not in (None, "float", "base64"):
            return None
        given = document.get("input")
        inputs = [given] if isinstance(given, str) or _are_tokens(given) else given
        if not (isinstance(inputs, list) and inputs):
            return None
        is_uniform = all(isinstance(each, str) for each in inputs) or all(map(_are_tokens, inputs))
        return cls(request, document, inputs) if is_uniform else None

    @classmethod
    def joined(cls, members: Sequence[Self]) -> Request:
        inputs = [each for member in members for each in member._inputs]
        return members[0].request.with_document(members[0]._document | {"input": inputs})

    @classmethod
    def split(cls, members: Sequence[Self], reply: Reply) -> list[Reply]:
        whole = parse(reply.body) or {}
        results = sorted(whole["data"], key=lambda result: result["index"])
        starts = [0, *accumulate(member.size for member in members)]
        if [result["index"] for result in results] != list(range(starts[-1])):
            raise ValueError("The results do not match the inputs.")
        lengths = [sum(map(len, member._inputs)) for member in members]
        replies = []
        for member, start, length in zip(members, starts, lengths, strict=False):
            own = [result | {"index": index} for index, result in enumerate(results[start : start + member.size])]
            answer = whole | {"data": own} | _share_of_usage(whole.get("usage"), length / (sum(lengths) or 1))
            replies.append(Reply(reply.status, h.without(reply.headers, h.BODY_FINGERPRINTS), dump(answer)))
        return replies


def _are_tokens(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)


def _share_of_usage(usage: object, share: float) -> Document:
    """Estimate one member's usage, since the server counts only the whole batch."""
    if not isinstance(usage, dict):
        return {}
    own = {key: round(count * share) if type(count) is int else count for key, count in usage.items()}
    return {"usage": own, NOTE_KEY: {"usage": "estimated"}}
