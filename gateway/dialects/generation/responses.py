"""`/v1/responses`. Its last event holds the whole response, so a cut has to build one."""

from dataclasses import dataclass, field

from gateway.core.body import Document
from gateway.dialects import sse
from gateway.dialects.generation.answer import NOTE_KEY, Answer, token_count
from gateway.dialects.generation.chat import error_document
from gateway.dialects.generation.request import Generation

# vLLM up to 0.32 ends a capped answer with `response.completed`, so the status decides, not the event.
_TERMINAL = frozenset({"response.completed", "response.incomplete"})
_AT_THE_LIMIT = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}


@dataclass(slots=True)
class _Item:
    item: Document
    done: bool = False
    parts: list[Document] = field(default_factory=list)
    open_text: list[str] = field(default_factory=list)


def _text_part(text: str) -> Document:
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def _usage(input_tokens: int, output_tokens: int) -> Document:
    return {
        "input_tokens": input_tokens,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens": output_tokens,
        "output_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": input_tokens + output_tokens,
    }


def _numbered(events: list[Document], start: int) -> list[Document]:
    return [event | {"sequence_number": number} for number, event in enumerate(events, start)]


class ResponsesAnswer(Answer):
    names_events = True
    plain_token = sse.token_pattern(r'"type":"response\.(?:output|reasoning)_text\.delta"')

    def __init__(self, request: "Responses", prompt_tokens_guess: int) -> None:
        super().__init__(1, prompt_tokens_guess)
        self._request = request
        # llama-server's opening event has little more than the id.
        self._response: Document = {"object": "response", "created_at": request.created, "model": request.model}
        self._items: dict[str, _Item] = {}
        self._next_number = 0

    def _feed(self, event: Document) -> None:
        kind = event["type"]
        self._next_number = int(event.get("sequence_number", self._next_number)) + 1
        if kind.endswith(".delta"):
            self._count(event["delta"])
            if kind in ("response.output_text.delta", "response.reasoning_text.delta"):
                self._item_of(event).open_text.append(event["delta"])
        elif kind in ("response.content_part.done", "response.reasoning_part.done"):
            item = self._item_of(event)
            item.parts.append(dict(event["part"]))
            item.open_text.clear()
        elif kind in ("response.output_item.added", "response.output_item.done"):
            self._feed_item(dict(event["item"]), done=kind.endswith("done"))
        elif kind == "response.failed":
            self.error = {"error": event["response"].get("error") or {"message": "The response failed."}}
        elif kind in _TERMINAL:
            self._finish(dict(event["response"]))
        elif "response" in event:
            self._response |= event["response"]

    def _item_of(self, event: Document) -> _Item:
        # Some vLLM releases give an item another id in its deltas.
        return self._items.get(event.get("item_id", "")) or list(self._items.values())[-1]

    def _feed_item(self, item: Document, *, done: bool) -> None:
        is_tool_call = item["type"] not in ("message", "reasoning")
        self.has_tool_call |= is_tool_call
        self.pieces += is_tool_call and not done
        self._items[item.get("id") or item["call_id"]] = _Item(item, done)

    def _finish(self, response: Document) -> None:
        self._response = response
        usage = response.get("usage") or {}
        self.counted_tokens = token_count(usage.get("output_tokens"))
        self.counted_prompt_tokens = token_count(usage.get("input_tokens"))
        self.hit_limit = (response.get("incomplete_details") or {}).get("reason") == "max_output_tokens"
        self.finished = self.ended = True

    def _texts(self) -> list[str]:
        texts = []
        for each in self._items.values():
            if each.item["type"] == "message":
                parts = each.item.get("content") if each.done else each.parts
                written = (
                    [part.get("text") for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []
                )
                texts.append("".join(text for text in [*written, *each.open_text] if isinstance(text, str)))
        return texts

    def reached(self, cap: int) -> bool:
        # llama-server says `completed` whatever stopped it.
        if "incomplete_details" not in self._response:
            return (self.counted_tokens or self.pieces) >= cap
        return super().reached(cap)

    def restate_as_capped(self) -> bytes | None:
        if self.hit_limit:
            return None
        self.hit_limit = True
        self._response |= {**_AT_THE_LIMIT, NOTE_KEY: {"cut": "cap"}}
        return self.encode(
            _numbered([{"type": "response.incomplete", "response": self._response}], self._next_number - 1)
        )

    def _ending(self, note: Document, tokens: int) -> list[Document]:
        events: list[Document] = []
        output = []
        for index, each in enumerate(self._items.values()):
            item = each.item
            if not each.done:
                parts, text = list(each.parts), "".join(each.open_text)
                if text and item["type"] == "message":
                    parts.append(_text_part(text))
                    events += _part_endings(item, index, len(each.parts), parts[-1])
                elif text:
                    parts.append({"type": "reasoning_text", "text": text})
                item = item | {"content": parts, "status": "incomplete"}
                events.append({"type": "response.output_item.done", "output_index": index, "item": item})
            output.append(item)
        response = {**self._response, **_AT_THE_LIMIT, "output": output, NOTE_KEY: note | {"usage": "estimated"}}
        response["usage"] = _usage(self.prompt_tokens_guess, tokens)
        return _numbered([*events, {"type": "response.incomplete", "response": response}], self._next_number)

    def whole(self) -> Document:
        # The server echoes the limit that it was sent. Unless that ended the answer, the caller expects its own.
        own_limit = self._request.own_limit
        if own_limit is not None and "max_output_tokens" in self._response and not self.hit_limit:
            return self._response | {"max_output_tokens": own_limit}
        return self._response

    def error_event(self, status: int, code: str, message: str) -> bytes:
        # The API's error event is flat, but the OpenAI SDK raises only on a nested `error`.
        event = {
            "type": "error",
            "code": code,
            "message": message,
            "param": None,
            **error_document(status, code, message),
        }
        return self.encode(_numbered([event], self._next_number))


def _place(item: Document, index: int, part_index: int) -> Document:
    return {"item_id": item.get("id"), "output_index": index, "content_index": part_index}


def _part_endings(item: Document, index: int, part_index: int, part: Document) -> list[Document]:
    place = _place(item, index, part_index)
    return [
        {"type": "response.output_text.done", **place, "text": part["text"], "logprobs": []},
        {"type": "response.content_part.done", **place, "part": part},
    ]


class Responses(Generation):
    limit_keys = ("max_output_tokens",)

    @staticmethod
    def keeps_state(document: Document) -> bool:
        return any(document.get(key) for key in ("background", "store", "previous_response_id", "conversation"))

    @property
    def can_cap(self) -> bool:
        # A background response is written after its call has returned, on nobody's clock.
        return super().can_cap and not self.document.get("background")

    @property
    def can_assemble(self) -> bool:
        # The server does not store a response that was cut, so its id would lead nowhere.
        extras = any(self.document.get(key) for key in ("include", "enable_response_messages"))
        return super().can_assemble and not self.keeps_state(self.document) and not extras

    def _is_structured(self) -> bool:
        text = self.document.get("text")
        return super()._is_structured() or (isinstance(text, dict) and self._asks_for_json(text.get("format")))

    def new_answer(self) -> Answer:
        return ResponsesAnswer(self, self._prompt_tokens_guess)

    def compose(self, text: str) -> Document:
        message = {"id": self._new_id("msg_"), "type": "message", "role": "assistant", "status": "completed"}
        return {
            "id": self._new_id("resp_"),
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": "completed",
            "output": [message | {"content": [_text_part(text)]}],
            "parallel_tool_calls": False,
            "tool_choice": "none",
            "tools": [],
            "usage": _usage(0, 0),
        }

    def events_of(self, whole: Document) -> list[Document]:
        opening: Document = whole | {"status": "in_progress", "output": [], "usage": None}
        events: list[Document] = [
            {"type": kind, "response": opening} for kind in ("response.created", "response.in_progress")
        ]
        for index, item in enumerate(whole["output"]):
            is_message = item["type"] == "message"
            begun = item | {"content": [], "status": "in_progress"} if is_message else item
            events.append({"type": "response.output_item.added", "output_index": index, "item": begun})
            for part_index, part in enumerate(item["content"] if is_message else []):
                if "text" in part:
                    place = _place(item, index, part_index)
                    events.append({"type": "response.content_part.added", **place, "part": part | {"text": ""}})
                    events.append(
                        {"type": "response.output_text.delta", **place, "delta": part["text"], "logprobs": []}
                    )
                    events += _part_endings(item, index, part_index, part)
            events.append({"type": "response.output_item.done", "output_index": index, "item": item})
        terminal = "response.incomplete" if whole.get("status") == "incomplete" else "response.completed"
        return _numbered([*events, {"type": terminal, "response": whole}], 0)
