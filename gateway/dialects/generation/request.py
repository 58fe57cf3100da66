"""A request to a text-generation route: what may be done to it without changing its meaning."""

import re
import uuid
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from gateway.core import headers as h
from gateway.core.body import Document, Unparsed, dump, short_name
from gateway.core.call import Call
from gateway.core.reply import EVENT_STREAM, Reply, json_reply
from gateway.dialects.generation.answer import MALFORMED, Answer, present, whole_number

_UNLIMITED = -1  # llama-server and Ollama
_BYTES_PER_TOKEN = 4
# Constrained decoding, as vLLM (old and new), llama-server and SGLang spell it.
_CONSTRAINTS = (
    *("structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"),
    *("grammar", "json_schema", "regex", "ebnf"),
)
# These change what an unstreamed answer holds, in ways that a stream does not reproduce.
_NOT_IN_STREAMS = frozenset(
    {"logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids", "n_probs", "echo", "best_of", "audio"}
    | {"use_beam_search", "kv_transfer_params", "ec_transfer_params", "verbose", "response_fields", "stream_options"}
)
_PROMPT_KEYS = ("model", "cache_salt", "tools", "system", "instructions", "messages", "input", "prompt", "text_input")
_SHORTEST_CACHED_PREFIX_BYTES, _LONGEST_PREFIX_BYTES = 1024, 64 << 10
_STOPPED_AT_A_LIMIT = re.compile(rb'reason": ?"(length|max_tokens|max_output_tokens)"')


def _asks_for_more_than_a_stream_has(document: Document) -> bool:
    asked = (key for key, value in document.items() if value is not None and value is not False)
    return any(key in _NOT_IN_STREAMS or key.startswith("return_") for key in asked)


class Generation(ABC):
    limit_keys: ClassVar[tuple[str, ...]]  # the one that wins first; the last is added when there is none
    default_limit: ClassVar[int | None] = None
    no_tools: ClassVar[object] = "none"

    def __init__(self, call: Call) -> None:
        document = call.document
        self.readable = document is not None and isinstance(document.get("stream"), bool | None)
        self.document: Document = document if document is not None and self.readable else {}
        self.prompt_bytes = call.upload.content_size
        self.created = int(call.trace.started_unix)
        self.model = short_name(self.document.get("model") or "")
        self.streamed = self.document.get("stream") is True

    @property
    def knows_shape(self) -> bool:
        """Whether it is known that the caller expects a stream, or that it does not."""
        return self.readable

    @property
    def is_plain_text(self) -> bool:
        """False if the answer is of no use unless whole: JSON, a forced tool call, or unknown."""
        return self.readable and not self._is_structured()

    @property
    def can_cap(self) -> bool:
        return self.is_plain_text and not self.has_tools

    @property
    def has_tools(self) -> bool:
        return bool(self.document.get("tools") or self.document.get("functions"))

    @property
    def streams_each_token(self) -> bool:
        return self.streamed

    @property
    def can_assemble(self) -> bool:
        """Whether the stream of this request holds all that its unstreamed answer would."""
        return self.is_plain_text and not _asks_for_more_than_a_stream_has(self.document)

    @property
    def is_deterministic(self) -> bool:
        return self.document.get("temperature") == 0 or self.document.get("seed") is not None

    def without_streaming(self) -> Document | None:
        """What it asks, whichever way the answer comes; None if the two ways would give different answers."""
        question = {key: value for key, value in self.document.items() if key not in ("stream", "stream_options")}
        return question if self.readable and not _asks_for_more_than_a_stream_has(question) else None

    def prompt_start(self) -> bytes:
        """In about the order that a model reads it, which is what a prefix cache goes by."""
        if self.prompt_bytes < _SHORTEST_CACHED_PREFIX_BYTES:
            return b""
        values = filter(None, map(self.document.get, _PROMPT_KEYS))
        return b"".join(
            bytes(each.text[:_LONGEST_PREFIX_BYTES]) if isinstance(each, Unparsed) else dump(each) for each in values
        )

    @property
    def own_limit(self) -> int | None:
        """The limit that holds without the gateway, as far as the request shows it."""
        stated = next(iter(self._limits().values()), self.default_limit)
        return None if stated == _UNLIMITED else whole_number(stated)

    @property
    def lowest_cap(self) -> int:
        """The server refuses anything lower."""
        return whole_number(self.document.get("min_tokens")) or 1

    def capped(self, cap: int) -> Document | None:
        """With every limit above `cap` lowered to it; None if that changes nothing."""
        stated = {key: whole_number(value) for key, value in self._limits().items()}
        if not stated:
            fits = self.default_limit is not None and self.default_limit <= cap
            return None if fits else self._with_limits({self.limit_keys[-1]: cap})
        lowered = {
            key: cap for key, value in stated.items() if value is not None and (value > cap or value == _UNLIMITED)
        }
        return self._with_limits(lowered) if lowered else None

    def streaming(self, document: Document) -> Document:
        return document | {"stream": True}

    def without_tool_calls(self) -> Document | None:
        """None if it could call no tool anyway."""
        if not self.document.get("tools") or self.document.get("tool_choice") == self.no_tools:
            return None
        return self.document | {"tool_choice": self.no_tools}

    def reply_with(self, whole: Any) -> Reply | None:
        """A ready-made answer, streamed if that is what the caller asked for."""
        if not self.knows_shape:  # a client that expects events reads plain JSON as an empty answer
            return None
        if not self.streamed:
            return json_reply(whole)
        answer = self.new_answer()
        try:
            body = answer.encode(self.events_of(whole)) + answer.closing
        except MALFORMED:  # not this API's answer, so the application must know what to do with it
            body = answer.encode([whole if isinstance(whole, dict) else {"data": whole}]) + answer.closing
        return Reply(200, [(h.CONTENT_TYPE, EVENT_STREAM + b"; charset=utf-8")], body)

    def answer_in(self, whole: Document | None) -> Answer | None:
        """Reads an unstreamed answer; None if it has some other shape."""
        answer = self.new_answer()
        try:
            for event in self.events_of(whole or {}):
                answer.feed(event)
        except MALFORMED:
            return None
        return None if answer.garbled or answer.error else answer

    @staticmethod
    def mentions_a_limit(raw_answer: bytes) -> bool:
        """For an answer that is too large or too strange to read."""
        return _STOPPED_AT_A_LIMIT.search(raw_answer) is not None

    def _limits(self) -> Document:
        return present({key: self.document.get(key) for key in self.limit_keys})

    def _with_limits(self, limits: Document) -> Document:
        return self.document | limits

    def _is_structured(self) -> bool:
        choice = self.document.get("tool_choice") or self.document.get("function_call") or "auto"
        mode = (choice.get("mode") or choice.get("type")) if isinstance(choice, dict) else choice
        return (
            mode not in ("auto", "none")
            or self._asks_for_json(self.document.get("response_format"))
            or any(self.document.get(key) for key in _CONSTRAINTS)
        )

    @staticmethod
    def _asks_for_json(answer_format: object) -> bool:
        return bool(answer_format) and not (isinstance(answer_format, dict) and answer_format.get("type") == "text")

    @property
    def _prompt_tokens_guess(self) -> int:
        return self.prompt_bytes // _BYTES_PER_TOKEN

    @staticmethod
    def _new_id(prefix: str) -> str:
        return prefix + uuid.uuid4().hex

    @abstractmethod
    def new_answer(self) -> Answer: ...

    @abstractmethod
    def compose(self, text: str) -> Document:
        """An unstreamed answer that says `text`."""

    @abstractmethod
    def events_of(self, whole: Document) -> list[Document]:
        """The stream that would have carried an unstreamed answer."""
