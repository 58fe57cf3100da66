"""A streamed answer of `/v1/responses`. Its last event holds the whole response, so a cut has to build one."""

import uuid
from dataclasses import dataclass, field

from gateway.core.bodies.body import Document
from gateway.protocols.budget_field import NOTE_KEY
from gateway.protocols.errors import openai_error
from gateway.protocols.framing import token_pattern
from gateway.protocols.generation.answer import Answer, StopReason, Usage, lacks, merge, token_count
from gateway.protocols.generation.request import Generation

# vLLM up to 0.32 ends a capped answer with `response.completed`, so the status decides, not the event.
_TERMINAL = frozenset({"response.completed", "response.incomplete"})
# The type of the item that each event's text belongs to.
_ITEM_TYPES = {"output_text": "message", "reasoning_text": "reasoning", "reasoning_part": "reasoning"}
AT_THE_LIMIT = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
STATUSES: dict[StopReason, Document] = {
    "stop": {"status": "completed"},
    "length": AT_THE_LIMIT,
    "content_filter": {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}},
}
NOT_STORED = {"store": False}  # no server has a response that the gateway has ended or written


@dataclass(slots=True)
class _Item:
    item: Document
    done: bool = False
    has_open_part: bool = False
    parts: list[Document] = field(default_factory=list)
    open_text: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return _text_of(self.parts) + "".join(self.open_text)


def _text_of(parts: list[Document] | None) -> str:
    return "".join(part.get("text") or "" for part in parts or ())


def _visible_length(text: str) -> int:
    """Count characters other than white space, which reasoning parsers trim from whole texts but not from streams."""
    return sum(map(len, text.split()))


def text_part(text: str) -> Document:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def usage_of(input_tokens: int, output_tokens: int) -> Document:
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": input_tokens + output_tokens,
    }


def numbered(events: list[Document], start: int) -> list[Document]:
    return [event | {"sequence_number": number} for number, event in enumerate(events, start)]


class ResponsesAnswer(Answer):
    names_events = True
    plain_token = token_pattern(r'"type":"response\.(?:output|reasoning)_text\.delta"')

    def __init__(self, request: Generation, prompt_tokens_guess: int) -> None:
        super().__init__(1, prompt_tokens_guess)
        self._request = request
        self._response: Document = {}
        self._items: list[_Item] = []
        self._next_number = 0
        self._was_called_complete = False  # although the cap ended it

    def _feed(self, event: Document) -> None:
        kind = event["type"]
        subject, _, step = kind.removeprefix("response.").rpartition(".")
        self._next_number = int(event.get("sequence_number", self._next_number)) + 1
        if step == "delta" and subject in _ITEM_TYPES:
            self._add(self._item_of(event, _ITEM_TYPES[subject]), event["delta"])
        elif step == "delta":
            self._count(event["delta"])
        elif subject in ("output_text", "reasoning_text", "content_part", "reasoning_part"):
            self._feed_part(event, subject, done=step == "done")
        elif subject == "output_item":
            self._feed_item(event, done=step == "done")
        elif kind == "response.failed":
            self._fail(event["response"].get("error") or {"message": "The response failed."})
        elif kind in _TERMINAL:
            self._finish(dict(event["response"]))
        elif "response" in event:
            self._response = {**event["response"], **self._response}  # with its null fields, which SDKs expect
            merge(self._response, event["response"])

    def _item_of(self, event: Document, item_type: str) -> _Item:
        """Find or add an event's item. Some vLLM releases change an item's id, and some servers announce no item."""
        item_id = event.get("item_id") or event.get("item", {}).get("id")
        same = [each for each in self._items if item_id and each.item.get("id") == item_id]
        if not (same or event["type"] == "response.output_item.added"):
            same = [each for each in self._items if each.item["type"] == item_type and not each.done]
        if not same:
            named = {"id": item_id, "type": item_type} | ({"role": "assistant"} if item_type == "message" else {})
            self._items.append(_Item(named))
        return (same or self._items)[-1]

    def _add(self, item: _Item, text: str) -> None:
        if text:
            self._count_content(text) if item.item["type"] == "message" else self._count(text)
            item.open_text.append(text)
            item.has_open_part = True

    def _catch_up(self, item: _Item, known: str, restated: str) -> None:
        """Add the text that no delta has brought: an event that restates a part or an item may be the first with it."""
        if restated.startswith(known):
            self._add(item, restated[len(known) :])

    def _feed_part(self, event: Document, subject: str, *, done: bool) -> None:
        part = event.get("part")
        is_reasoning = subject.startswith("reasoning") or (part or {}).get("type") == "reasoning_text"
        item = self._item_of(event, "reasoning" if is_reasoning else "message")
        self._catch_up(item, "".join(item.open_text), (part or event).get("text") or "")
        item.has_open_part = not (done and part is not None)
        if done and part is not None:
            item.parts.append(part | ({"text": "".join(item.open_text)} if item.open_text else {}))
            item.open_text.clear()

    def _feed_item(self, event: Document, *, done: bool) -> None:
        stated = event["item"]
        item, is_tool_call = self._item_of(event, stated["type"]), stated["type"] not in ("message", "reasoning")
        self.has_tool_call |= is_tool_call
        self.pieces += is_tool_call and not done
        text = "" if is_tool_call else _text_of(stated.get("content"))
        self._catch_up(item, item.text, text)
        # An item that is called done with less than its deltas said stays open, so that a cut keeps their text.
        item.item, item.done = item.item | stated, done and _visible_length(text) >= _visible_length(item.text)

    def _finish(self, response: Document) -> None:
        self.finished = self.ended = True
        self._check_reason(response.get("status"))
        output = response.get("output") or []
        texts = [_text_of(each.get("content")) for each in output if each["type"] in ("message", "reasoning")]
        said = "".join(each.text for each in self._items)
        lacks_text = _visible_length("".join(texts)) < _visible_length(said)
        lacks_items = len(output) < max(len(self._items), bool(self.pieces))
        self.garbled |= lacks_text or lacks_items or lacks(response, self._response) or not response.get("status")
        if not self.has_text:
            for text in filter(None, (_text_of(each.get("content")) for each in output if each["type"] == "message")):
                self._count_content(text)
        self._response, usage = response, response.get("usage") or {}
        self.counted_tokens = token_count(usage.get("output_tokens"))
        self.counted_prompt_tokens = token_count(usage.get("input_tokens"))
        self._check_reason(reason := (response.get("incomplete_details") or {}).get("reason"))
        self.hit_limit = reason == "max_output_tokens"

    @property
    def is_in_doubt(self) -> bool:
        messages = (item for item in self._response.get("output") or () if item.get("type") == "message")
        is_named = all(key in self._response for key in ("id", "created_at", "model"))
        return self.counted_tokens is None or not (is_named and all("role" in each for each in messages))

    @property
    def text(self) -> str:
        return "".join(each.text for each in self._items if each.item["type"] == "message")

    def reached(self, cap: int) -> bool:
        # llama-server and Ollama say `completed` whatever stopped it.
        return super().reached(cap) if self.hit_limit else (self.counted_tokens or self.pieces) >= cap

    def _saw_cap(self) -> None:
        self._was_called_complete, self.hit_limit = not self.hit_limit, True
        self._response |= AT_THE_LIMIT

    def _noted(self, finishing: Document) -> Document:
        kind = "response.incomplete" if self._was_called_complete else finishing.get("type")
        return finishing | {"type": kind, "response": self._response | {NOTE_KEY: self.note}}

    def _text_events(self, text: str) -> list[Document]:
        last, index, events = self._items[-1] if self._items else None, len(self._items) - 1, []
        if last is None or last.done or last.item["type"] != "message":
            item = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "status": "in_progress"}
            last, index = _Item(item), index + 1
            events.append({"type": "response.output_item.added", "output_index": index, "item": item | {"content": []}})
        place = place_of(last.item, index, len(last.parts))
        if not last.has_open_part:
            events.append({"type": "response.content_part.added", **place, "part": text_part("")})
        events.append({"type": "response.output_text.delta", **place, "delta": text, "logprobs": []})
        return numbered(events, self._next_number)

    def _ending(self, note: Document, usage: Usage, reason: StopReason) -> list[Document]:
        status = STATUSES[reason]
        events: list[Document] = []
        output = []
        for index, each in enumerate(self._items):
            item = each.item
            if not each.done:
                parts, text = list(each.parts), "".join(each.open_text)
                if text and item["type"] == "message":
                    parts.append(text_part(text))
                    events += part_endings(place_of(item, index, len(each.parts)), parts[-1])
                elif text:
                    parts.append({"type": "reasoning_text", "text": text})
                item = item | {"content": parts, "status": status["status"]}
                events.append({"type": "response.output_item.done", "output_index": index, "item": item})
            output.append(item)
        response = self._named() | status | NOT_STORED | {NOTE_KEY: note}
        response |= {"output": output, "usage": usage_of(usage.prompt_tokens, usage.tokens)}
        return numbered([*events, {"type": f"response.{status['status']}", "response": response}], self._next_number)

    def _whole(self) -> Document:
        # The server echoes the limit that it was sent. Unless that ended the answer, the caller expects its own.
        own_limit = self._request.own_limit
        if own_limit is not None and "max_output_tokens" in self._response and not self.hit_limit:
            return self._named() | {"max_output_tokens": own_limit}
        return self._named()

    def _named(self) -> Document:
        """Return the response with its identity filled in: llama-server's opening event has little more than the id."""
        request = self._request
        return {"object": "response", "created_at": request.created, "model": request.model} | self._response

    def error_event(self, status: int, code: str, message: str) -> bytes:
        # The API's error event is flat, but the OpenAI SDK raises only on a nested `error`.
        flat = {"type": "error", "code": code, "message": message, "param": None}
        return self.encode(numbered([flat | openai_error(status, code, message)], self._next_number))


def place_of(item: Document, index: int, part_index: int) -> Document:
    return {"item_id": item.get("id"), "output_index": index, "content_index": part_index}


def part_endings(place: Document, part: Document) -> list[Document]:
    return [
        {"type": "response.output_text.done", **place, "text": part["text"], "logprobs": []},
        {"type": "response.content_part.done", **place, "part": part},
    ]
