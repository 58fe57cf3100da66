"""`/v1/responses`. Its last event holds the whole response, so a cut has to build one."""

import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field

from gateway.core.bodies.body import Document, dump, parse, short_name
from gateway.protocols.budget_field import NOTE_KEY
from gateway.protocols.errors import openai_error
from gateway.protocols.framing import token_pattern
from gateway.protocols.generation.answer import Answer, StopReason, Usage, lacks, merge, token_count
from gateway.protocols.generation.edits import (
    TEMPLATE_WITHOUT_THINKING,
    ThinkingLimit,
    with_last_message,
    with_suffix,
    with_user_text,
)
from gateway.protocols.generation.request import Generation
from gateway.protocols.generation.texts import Text

# vLLM up to 0.32 ends a capped answer with `response.completed`, so the status decides, not the event.
_TERMINAL = frozenset({"response.completed", "response.incomplete"})
# The type of the item that each event's text belongs to.
_ITEM_TYPES = {"output_text": "message", "reasoning_text": "reasoning", "reasoning_part": "reasoning"}
_AT_THE_LIMIT = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
_STATUSES: dict[StopReason, Document] = {
    "stop": {"status": "completed"},
    "length": _AT_THE_LIMIT,
    "content_filter": {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}},
}
_WRITTEN = ("output", "output_text", "error")  # the rest of a response repeats its request
_NOT_STORED = {"store": False}  # no server has a response that the gateway has ended or written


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


def _text_part(text: str) -> Document:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _usage(input_tokens: int, output_tokens: int) -> Document:
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": input_tokens + output_tokens,
    }


def _numbered(events: list[Document], start: int) -> list[Document]:
    return [event | {"sequence_number": number} for number, event in enumerate(events, start)]


class ResponsesAnswer(Answer):
    names_events = True
    plain_token = token_pattern(r'"type":"response\.(?:output|reasoning)_text\.delta"')

    def __init__(self, request: "Responses", prompt_tokens_guess: int) -> None:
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
        self._response |= _AT_THE_LIMIT

    def _noted(self, finishing: Document) -> Document:
        kind = "response.incomplete" if self._was_called_complete else finishing.get("type")
        return finishing | {"type": kind, "response": self._response | {NOTE_KEY: self.note}}

    def _text_events(self, text: str) -> list[Document]:
        last, index, events = self._items[-1] if self._items else None, len(self._items) - 1, []
        if last is None or last.done or last.item["type"] != "message":
            item = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "status": "in_progress"}
            last, index = _Item(item), index + 1
            events.append({"type": "response.output_item.added", "output_index": index, "item": item | {"content": []}})
        place = _place(last.item, index, len(last.parts))
        if not last.has_open_part:
            events.append({"type": "response.content_part.added", **place, "part": _text_part("")})
        events.append({"type": "response.output_text.delta", **place, "delta": text, "logprobs": []})
        return _numbered(events, self._next_number)

    def _ending(self, note: Document, usage: Usage, reason: StopReason) -> list[Document]:
        status = _STATUSES[reason]
        events: list[Document] = []
        output = []
        for index, each in enumerate(self._items):
            item = each.item
            if not each.done:
                parts, text = list(each.parts), "".join(each.open_text)
                if text and item["type"] == "message":
                    parts.append(_text_part(text))
                    events += _part_endings(_place(item, index, len(each.parts)), parts[-1])
                elif text:
                    parts.append({"type": "reasoning_text", "text": text})
                item = item | {"content": parts, "status": status["status"]}
                events.append({"type": "response.output_item.done", "output_index": index, "item": item})
            output.append(item)
        response = self._named() | status | _NOT_STORED | {NOTE_KEY: note}
        response |= {"output": output, "usage": _usage(usage.prompt_tokens, usage.tokens)}
        return _numbered([*events, {"type": f"response.{status['status']}", "response": response}], self._next_number)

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
        return self.encode(_numbered([flat | openai_error(status, code, message)], self._next_number))


def _place(item: Document, index: int, part_index: int) -> Document:
    return {"item_id": item.get("id"), "output_index": index, "content_index": part_index}


def _part_endings(place: Document, part: Document) -> list[Document]:
    return [
        {"type": "response.output_text.done", **place, "text": part["text"], "logprobs": []},
        {"type": "response.content_part.done", **place, "part": part},
    ]


class Responses(Generation):
    limit_keys = ("max_output_tokens",)

    @staticmethod
    def keeps_state(document: Document) -> bool:
        """Whether a request relies on stored state.

        `store` defaults to true, but only a caller that states it would rather have no answer than a cut one.
        """
        return any(document.get(key) for key in ("background", "store", "previous_response_id", "conversation"))

    @staticmethod
    def follows(document: Document) -> str | None:
        earlier = document.get("previous_response_id") or document.get("conversation")
        return short_name(earlier.get("id") if isinstance(earlier, dict) else earlier) or None

    @property
    def can_cap(self) -> bool:
        # A background response is written after its call has returned, on nobody's clock.
        return super().can_cap and not self.document.get("background")

    @property
    def can_assemble(self) -> bool:
        # The server does not store a response that was cut, so its id would lead nowhere.
        extras = any(self.document.get(key) for key in ("include", "enable_response_messages"))
        return super().can_assemble and not self.keeps_state(self.document) and not extras

    def _refers_to_text(self) -> bool:
        # A stored response must say what its caller was told.
        return super()._refers_to_text() or self.keeps_state(self.document) or bool(self.document.get("include"))

    @property
    def asks_beyond_text(self) -> str | None:
        return "include" if "logprobs" in str(self.document.get("include")) else super().asks_beyond_text

    def texts_in(self, document: Document) -> Iterator[Text]:
        response = document if "output" in document and "type" not in document else document.get("response")
        return super().texts_in(
            {key: response.get(key) for key in _WRITTEN} if isinstance(response, dict) else document
        )

    def continued(self, text: str) -> Document | None:
        # vLLM goes on from a last message that has this status.
        begun = {"id": self._new_id("msg_"), "type": "message", "role": "assistant", "status": "in_progress"}
        asked = self.document.get("input")
        listed = {"input": [{"role": "user", "content": asked}]} if isinstance(asked, str) else {}
        return with_last_message(self.document | listed, "input", begun | {"content": [_text_part(text)]})

    def with_instruction(self, text: str) -> Document | None:
        document = self.document
        return with_suffix(document, "input", f"\n\n{text}") or with_user_text(document, "input", text, "input_text")

    def _thinking_fields(self, limit: ThinkingLimit, tokens: int) -> Document | None:
        return None if limit == "budget" else TEMPLATE_WITHOUT_THINKING | {"reasoning": {"effort": limit}}

    def _is_structured(self) -> bool:
        return super()._is_structured() or self._asks_for_json(self._format_in("text"))

    def as_stopped_at_limit(self, raw_answer: bytes, answer: Answer | None) -> bytes:
        says_completed = answer is not None and not answer.hit_limit
        return dump((parse(raw_answer) or {}) | _AT_THE_LIMIT) if says_completed else raw_answer

    def new_answer(self) -> Answer:
        return ResponsesAnswer(self, self._prompt_tokens_guess)

    def compose(self, text: str, reason: StopReason = "stop") -> Document:
        message = {"id": self._new_id("msg_"), "type": "message", "role": "assistant", "status": "completed"}
        return {
            "id": self._new_id("resp_"),
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            **_STATUSES[reason],
            "output": [message | {"content": [_text_part(text)]}],
            "parallel_tool_calls": False,
            "tool_choice": "none",
            "tools": [],
            "usage": _usage(0, 0),
            **_NOT_STORED,
        }

    def events_of(self, whole: Document) -> list[Document]:
        opening: Document = whole | {"status": "in_progress", "output": [], "usage": None}
        events: list[Document] = [{"type": f"response.{at}", "response": opening} for at in ("created", "in_progress")]
        for index, item in enumerate(whole["output"]):
            is_message = item["type"] == "message"
            begun = item | {"content": [], "status": "in_progress"} if is_message else item
            events.append({"type": "response.output_item.added", "output_index": index, "item": begun})
            for part_index, part in enumerate(item["content"] if is_message else []):
                if "text" in part:
                    place, text = _place(item, index, part_index), part["text"]
                    events.append({"type": "response.content_part.added", **place, "part": part | {"text": ""}})
                    events.append({"type": "response.output_text.delta", **place, "delta": text, "logprobs": []})
                    events += _part_endings(place, part)
            events.append({"type": "response.output_item.done", "output_index": index, "item": item})
        terminal = "response.incomplete" if whole.get("status") == "incomplete" else "response.completed"
        return _numbered([*events, {"type": terminal, "response": whole}], 0)
