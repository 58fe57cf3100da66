"""`/v1/messages`, the Anthropic API as vLLM and llama-server serve it."""

from dataclasses import dataclass, field
from typing import ClassVar

from gateway.core.bodies.body import Document, dump, parse, present
from gateway.protocols.budget_field import NOTE_KEY
from gateway.protocols.errors import anthropic_error
from gateway.protocols.framing import SSE, token_pattern
from gateway.protocols.generation.answer import Answer, StopReason, Usage, merge, token_count
from gateway.protocols.generation.edits import TEMPLATE_WITHOUT_THINKING, ThinkingLimit, merged
from gateway.protocols.generation.request import Generation

_PROSE = ("text", "thinking")
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "content_filter": "refusal"}


@dataclass(slots=True)
class _Block:
    start: Document
    texts: dict[str, list[str]] = field(default_factory=dict)
    open: bool = True

    def whole(self) -> Document:
        texts = {key: "".join(parts) for key, parts in self.texts.items()}
        arguments = texts.pop("partial_json", "")
        return self.start | texts | ({"input": parse(arguments.encode(errors="backslashreplace"))} if arguments else {})


class MessagesAnswer(Answer):
    closing = SSE.encode({"type": "message_stop"}, "message_stop")
    names_events = True
    error_document = staticmethod(anthropic_error)
    plain_token = token_pattern('"type":"content_block_delta"', '"(?:text|thinking)":"[^"]')

    def __init__(self, prompt_tokens_guess: int) -> None:
        super().__init__(1, prompt_tokens_guess)
        self._message: Document = {}
        self._usage: Document = {}
        self._blocks: dict[int, _Block] = {}
        self._has_unknown_event = False

    def _feed(self, event: Document) -> None:
        pieces = self.pieces
        match event["type"]:
            case "content_block_delta":
                self._feed_delta(self._blocks[event["index"]], event["delta"])
            case "content_block_start":
                self._start(event["index"], event["content_block"])
            case "content_block_stop":
                self._stop(self._blocks[event["index"]])
            case "message_start":
                merge(self._message, event["message"])
                merge(self._usage, event["message"].get("usage") or {})
                for index, block in enumerate(event["message"].get("content") or ()):
                    self._start(index, block)
            case "message_delta":
                self._finish(event)
            case "message_stop":
                self._close()
            case kind:
                self._has_unknown_event |= kind != "ping"
        self.is_summed_up &= self.pieces == pieces
        if self.finished and self.pieces > pieces:
            self.resumed, self.finished, self._message["stop_reason"] = True, False, None

    def _start(self, index: int, start: Document) -> None:
        if index in self._blocks:
            self.garbled |= any(start.get(key) for key in _PROSE) or start["type"] != self._blocks[index].start["type"]
            return
        block = self._blocks[index] = _Block(dict(start))
        self._feed_delta(block, {key: start.get(key) for key in _PROSE})
        if "tool_use" in start["type"]:
            self.has_tool_call = True
            self.pieces += 1

    def _feed_delta(self, block: _Block, delta: Document) -> None:
        for key, text in delta.items():
            if key != "type" and text:
                if key != "signature":
                    self._count_content(text) if key == "text" else self._count(text)
                block.texts.setdefault(key, []).append(str(text))

    def _stop(self, block: _Block) -> None:
        block.open = False
        if "partial_json" in block.texts and block.whole()["input"] is None:
            self.garbled = True

    def _finish(self, event: Document) -> None:
        merge(self._message, event["delta"] | {NOTE_KEY: event.get(NOTE_KEY)})
        merge(self._usage, usage := event.get("usage") or {})
        self.counted_tokens = token_count(usage.get("output_tokens")) or self.counted_tokens
        self.is_summed_up = bool(usage)
        # This API counts the cached part of a prompt apart.
        counts = [token_count(value) for key, value in self._usage.items() if key.endswith("input_tokens")]
        self.counted_prompt_tokens = sum(filter(None, counts)) or None
        self._check_reason(reason := self._message.get("stop_reason"))
        self.hit_limit, self.finished = reason == "max_tokens", bool(reason)

    @property
    def is_in_doubt(self) -> bool:
        is_counted = self.counted_prompt_tokens is not None and (self.counted_tokens is not None or not self.pieces)
        is_named = all(key in self._message for key in ("id", "model"))
        return self._has_unknown_event or not (is_counted and is_named)

    @property
    def text(self) -> str:
        return "".join(text for block in self._blocks.values() for text in block.texts.get("text", ()))

    def _stops(self) -> list[Document]:
        return [{"type": "content_block_stop", "index": index} for index, block in self._blocks.items() if block.open]

    def _text_events(self, text: str) -> list[Document]:
        index, opening = max(self._blocks, default=-1), []
        if index < 0 or not (self._blocks[index].open and self._blocks[index].start["type"] == "text"):
            index += 1
            start = {"type": "content_block_start", "index": index, "content_block": {"type": "text", "text": ""}}
            opening = [*self._stops(), start]
        return [
            *opening,
            {"type": "content_block_delta", "index": index, "delta": {"type": "text_delta", "text": text}},
        ]

    def _ending(self, note: Document, usage: Usage, reason: StopReason) -> list[Document]:
        stop = {"stop_reason": _STOP_REASONS[reason], "stop_sequence": None}
        ending = {"type": "message_delta", "delta": stop, "usage": {"output_tokens": usage.tokens}, NOTE_KEY: note}
        return [*self._stops(), ending]

    def _whole(self) -> Document:
        content = [block.whole() for block in self._blocks.values()] or [{"type": "text", "text": ""}]
        return {"type": "message", "role": "assistant", **self._message, "content": content, "usage": self._usage}


class Messages(Generation):
    limit_keys = ("max_tokens",)
    delta_keys = ("delta", "content_block")
    no_tools: ClassVar[object] = {"type": "none"}

    def _is_structured(self) -> bool:
        formats = (self.document.get("output_format"), self._format_in("output_config"))
        return super()._is_structured() or any(map(self._asks_for_json, formats))

    def with_thinking(self, limit: ThinkingLimit, tokens: int) -> Document | None:
        if limit == "budget":
            return self.document | {"thinking": {"type": "enabled", "budget_tokens": tokens}}
        off = merged(self.document, TEMPLATE_WITHOUT_THINKING) | {"thinking": {"type": "disabled"}}
        return off if limit == "none" else None

    def new_answer(self) -> Answer:
        return MessagesAnswer(self._prompt_tokens_guess)

    def compose(self, text: str, reason: StopReason = "stop") -> Document:
        return {
            "id": self._new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [{"type": "text", "text": text}],
            "stop_reason": _STOP_REASONS[reason],
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }

    def events_of(self, whole: Document) -> list[Document]:
        events: list[Document] = [{"type": "message_start", "message": whole | {"content": [], "stop_reason": None}}]
        for index, block in enumerate(whole["content"]):
            kind = block["type"]
            if kind in _PROSE:
                start, delta = block | {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
            else:
                arguments = dump(block.get("input", {})).decode()
                start, delta = block | {"input": {}}, {"type": "input_json_delta", "partial_json": arguments}
            events.append({"type": "content_block_start", "index": index, "content_block": start})
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
            events.append({"type": "content_block_stop", "index": index})
        stop = {"stop_reason": whole.get("stop_reason", "end_turn"), "stop_sequence": whole.get("stop_sequence")}
        ending = {"type": "message_delta", "delta": stop, "usage": whole.get("usage") or {"output_tokens": 0}}
        return [*events, ending | present({NOTE_KEY: whole.get(NOTE_KEY)})]
