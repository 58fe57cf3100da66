"""`/v1/messages`, the Anthropic API as vLLM and llama-server serve it."""

from dataclasses import dataclass, field
from typing import ClassVar

from gateway.core.body import Document, dump, parse
from gateway.dialects import sse
from gateway.dialects.generation.answer import NOTE_KEY, Answer, present, token_count, whole_number
from gateway.dialects.generation.request import Generation

_PROSE = ("text", "thinking")
_ERROR_TYPES = {403: "permission_error", 404: "not_found_error", 413: "request_too_large", 504: "timeout_error"}


@dataclass(slots=True)
class _Block:
    start: Document
    texts: dict[str, list[str]] = field(default_factory=dict)
    open: bool = True

    def whole(self) -> Document:
        texts = {key: "".join(parts) for key, parts in self.texts.items()}
        arguments = texts.pop("partial_json", "")
        return self.start | texts | ({"input": parse(arguments.encode())} if arguments else {})


class MessagesAnswer(Answer):
    closing = sse.encode({"type": "message_stop"}, "message_stop")
    names_events = True
    plain_token = sse.token_pattern('"type":"content_block_delta"', '"(?:text|thinking)":"[^"]')

    def __init__(self, prompt_tokens_guess: int) -> None:
        super().__init__(1, prompt_tokens_guess)
        self._message: Document = {}
        self._usage: Document = {}
        self._blocks: dict[int, _Block] = {}

    def _feed(self, event: Document) -> None:
        match event["type"]:
            case "content_block_delta":
                self._feed_delta(self._blocks[event["index"]], event["delta"])
            case "content_block_start":
                block = self._blocks[event["index"]] = _Block(dict(event["content_block"]))
                if "tool_use" in block.start["type"]:
                    self.has_tool_call = True
                    self.pieces += 1
            case "content_block_stop":
                self._stop(self._blocks[event["index"]])
            case "message_start":
                self._message = dict(event["message"])
                self._usage = present(self._message.get("usage") or {})
            case "message_delta":
                self._finish(event)
            case "message_stop":
                self.finished = self.ended = True

    def _feed_delta(self, block: _Block, delta: Document) -> None:
        for key, text in delta.items():
            if key != "type" and text:
                if key != "signature":
                    self._count(text)
                block.texts.setdefault(key, []).append(str(text))

    def _stop(self, block: _Block) -> None:
        block.open = False
        if "partial_json" in block.texts and block.whole()["input"] is None:
            self.garbled = True

    def _finish(self, event: Document) -> None:
        self._message |= event["delta"] | present({NOTE_KEY: event.get(NOTE_KEY)})
        self._usage |= present(event.get("usage") or {})
        self.counted_tokens = token_count((event.get("usage") or {}).get("output_tokens"))
        # This API counts the cached part of a prompt apart.
        counts = [token_count(value) for key, value in self._usage.items() if key.endswith("input_tokens")]
        self.counted_prompt_tokens = sum(filter(None, counts)) or None
        self.hit_limit = self._message.get("stop_reason") == "max_tokens"
        self.finished = bool(self._message.get("stop_reason"))

    def _texts(self) -> list[str]:
        return ["".join(block.texts.get("text", [])) for block in self._blocks.values()]

    def _ending(self, note: Document, tokens: int) -> list[Document]:
        stops = [{"type": "content_block_stop", "index": index} for index, block in self._blocks.items() if block.open]
        ending = {"type": "message_delta", "delta": {"stop_reason": "max_tokens", "stop_sequence": None}}
        return [*stops, {**ending, "usage": {"output_tokens": tokens}, NOTE_KEY: note | {"usage": "estimated"}}]

    def whole(self) -> Document:
        content = [block.whole() for block in self._blocks.values()] or [{"type": "text", "text": ""}]
        return self._message | {"content": content, "usage": self._usage}

    def error_event(self, status: int, code: str, message: str) -> bytes:
        return self.encode([Messages.error_document(status, code, message)])


class Messages(Generation):
    limit_keys = ("max_tokens",)
    no_tools: ClassVar[object] = {"type": "none"}

    @staticmethod
    def error_document(status: int, code: str, message: str) -> Document:
        kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message, "code": code}}

    @property
    def lowest_cap(self) -> int:
        thinking = self.document.get("thinking")
        thinking_budget = whole_number(thinking.get("budget_tokens")) if isinstance(thinking, dict) else None
        return max(super().lowest_cap, (thinking_budget or 0) + 1)

    def _is_structured(self) -> bool:
        config = self.document.get("output_config")
        formats = (self.document.get("output_format"), config.get("format") if isinstance(config, dict) else None)
        return super()._is_structured() or any(map(self._asks_for_json, formats))

    def new_answer(self) -> Answer:
        return MessagesAnswer(self._prompt_tokens_guess)

    def compose(self, text: str) -> Document:
        return {
            "id": self._new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": [{"type": "text", "text": text}],
            "stop_reason": "end_turn",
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
        return [*events, {"type": "message_delta", "delta": stop, "usage": whole.get("usage") or {"output_tokens": 0}}]
