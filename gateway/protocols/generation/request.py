"""A request to a text-generation route: what may be done to it without changing its meaning."""

import copy
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, Self

from pydantic import TypeAdapter, ValidationError

from gateway.core import Reply, Request, Traits, json_reply, unix_time
from gateway.core.bodies.body import Document, Unparsed, dump, present, short_name
from gateway.core.http import headers as h
from gateway.protocols import errors
from gateway.protocols.framing import SSE, Framing
from gateway.protocols.generation.answer import MALFORMED, Answer, StopReason, whole_number
from gateway.protocols.generation.edits import ThinkingLimit, merged, with_last_message, with_user_text
from gateway.protocols.generation.texts import Text, texts_in

IMPLIED = "implied"  # in place of a field's name: the limit that the API sets when the request states none

_UNLIMITED = -1  # llama-server and Ollama
_RANDOM_SEED = 0xFFFF_FFFF  # llama-server's -1, as an unsigned number
_BYTES_PER_TOKEN = 4  # the usual rule of thumb for English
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
# These give what the model wrote, or nearly wrote, as tokens or sound, or leave it to be fetched later.
_BEYOND_TEXT = (
    *("logprobs", "top_logprobs", "prompt_logprobs", "logprob_token_ids", "n_probs", "return_logprobs"),
    *("return_log_probs", "return_token_ids", "return_tokens", "audio", "background", "enable_response_messages"),
)
_PROMPT_KEYS = ("model", "cache_salt", "tools", "system", "instructions", "messages", "input", "prompt", "text_input")
# Chosen: a shorter prompt gains little from a prefix cache, and the longest bounds what is copied.
_SHORTEST_CACHED_PREFIX_BYTES, _LONGEST_PREFIX_BYTES = 1024, 64 << 10
_FINISH_REASON = re.compile(rb'"(?:finish|done)_reason": ?"(\w+)"')
_STOPPED_AT_A_LIMIT = re.compile(rb'reason": ?"(length|max_tokens|max_output_tokens)"')
_TOOL_KEYS = ("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call")
# As vLLM, llama-server, the Anthropic API, SGLang and Seed-OSS's template spell it.
_THINKING_BUDGETS = (
    *(("thinking_token_budget",), ("thinking_budget_tokens",), ("reasoning_budget_tokens",)),
    *(("thinking", "budget_tokens"), ("custom_params", "thinking_budget"), ("chat_template_kwargs", "thinking_budget")),
)
_THINKING_SWITCHES = ("chat_template_kwargs", "reasoning_effort", "reasoning", "thinking", "think")
_FLAG = TypeAdapter(bool)


def _flag(value: object) -> bool | None:
    """Read a boolean as vLLM and SGLang do, which take "true" and 1 for true. None if they would refuse it."""
    try:
        return value if isinstance(value, bool) else _FLAG.validate_python(value)
    except ValidationError:
        return None


def _asks_for_more_than_a_stream_has(document: Document) -> bool:
    asked = (key for key, value in document.items() if value is not None and value is not False)
    return any(key in _NOT_IN_STREAMS or key.startswith("return_") for key in asked)


class Generation(ABC):
    limit_keys: ClassVar[tuple[str, ...]]  # the one that wins first; the last is added when there is none
    default_limit: ClassVar[int | None] = None
    no_tools: ClassVar[object] = "none"
    framing: ClassVar[Framing] = SSE
    delta_keys: ClassVar[tuple[str, ...]] = ("delta",)  # below these, an event adds to the text before it
    streams_by_default: ClassVar[bool] = False
    always_continues: ClassVar[bool] = False  # text that is added to its prompt goes through no chat template

    def __init__(self, request: Request) -> None:
        document = request.document
        stream = None if document is None else document.get("stream")
        streamed = self.streams_by_default if stream is None else _flag(stream)
        self.readable = document is not None and streamed is not None
        self.document: Document = document if document is not None and self.readable else {}
        self.prompt_bytes = request.upload.content_size
        self._prompt_tokens_guess = self.prompt_bytes // _BYTES_PER_TOKEN
        self.created = int(unix_time())
        self.model = short_name(self.document.get("model"))
        self.streamed = self.readable and bool(streamed)
        self._ignored = frozenset[str]()

    def for_server(self, traits: Traits) -> Self:
        """Return the request as that server reads it, without the limits that it ignores."""
        if not traits.ignored_limits:
            return self
        view = copy.copy(self)
        view._ignored = traits.ignored_limits
        return view

    @property
    def knows_shape(self) -> bool:
        """Whether it is known that the caller expects a stream, or that it does not."""
        return self.readable

    @cached_property
    def is_plain_text(self) -> bool:
        """Whether part of the answer is of use: not if it is JSON, a forced tool call, or unknown."""
        return self.readable and not self._is_structured()

    @property
    def can_cap(self) -> bool:
        return self.is_plain_text and not self.has_tools

    @cached_property
    def is_one_text(self) -> bool:
        """Whether the answer is one plain text, to which nothing else refers, such as log probabilities."""
        return self.is_plain_text and self._choices == 1 and not self._refers_to_text()

    def _refers_to_text(self) -> bool:
        return _asks_for_more_than_a_stream_has(self._question)

    @property
    def asks_beyond_text(self) -> str | None:
        """The key, if any, by which it asks for output that a guard cannot read."""
        if any(type(each) is int for each in self._stated("logprobs")):  # on completions, even 0 asks for some
            return "logprobs"
        return next((key for key in _BEYOND_TEXT if any(self._stated(key))), None)

    def _stated(self, *keys: str) -> list[object]:
        """Return the values of these keys from every place where a server may read them."""
        return [self.document.get(key) for key in keys]

    def texts_in(self, document: Document) -> Iterator[Text]:
        """Return all the text that an event or an unstreamed answer would show."""
        return texts_in(document, self.delta_keys)

    @property
    def _choices(self) -> int:
        return 1

    @property
    def has_tools(self) -> bool:
        return bool(self.document.get("tools") or self.document.get("functions"))

    @property
    def streams_each_token(self) -> bool:
        return self.streamed

    @property
    def can_assemble(self) -> bool:
        """Whether the stream of this request holds all that its unstreamed answer would."""
        return self._streams_faithfully and not _asks_for_more_than_a_stream_has(self.document)

    @property
    def _streams_faithfully(self) -> bool:
        """Whether the streamed and unstreamed answers agree. They come from different code, so only plain text does."""
        return self.is_plain_text and (not self.has_tools or self._tool_mode == "none")

    @property
    def can_store_stream(self) -> bool:
        """Whether its stream can be given again from the assembled answer."""
        return self.readable and not _asks_for_more_than_a_stream_has(self._question)

    @property
    def _question(self) -> Document:
        return {key: value for key, value in self.document.items() if key not in ("stream", "stream_options")}

    @property
    def is_deterministic(self) -> bool:
        seed = whole_number(self._sampling.get("seed"))
        return self._sampling.get("temperature") == 0 or (seed is not None and seed >= 0 and seed != _RANDOM_SEED)

    @property
    def _sampling(self) -> Document:
        return self.document

    def without_streaming(self) -> Document | None:
        """Return the request without its streaming fields, or None if streaming would change the answer."""
        return self._question if self._streams_faithfully and self.can_store_stream else None

    def prompt_start(self) -> bytes:
        """Return the start of the prompt in about the order that a model reads it, as a prefix cache does."""
        if self.prompt_bytes < _SHORTEST_CACHED_PREFIX_BYTES:
            return b""
        values = filter(None, map(self.document.get, _PROMPT_KEYS))
        return b"".join(
            bytes(each.text[:_LONGEST_PREFIX_BYTES]) if isinstance(each, Unparsed) else dump(each) for each in values
        )

    @property
    def own_limit(self) -> int | None:
        """The limit that holds without the gateway, as far as the request shows it."""
        stated = next(iter(self._limits().values()), self._implied_limit)
        return None if stated == _UNLIMITED else whole_number(stated)

    @property
    def lowest_cap(self) -> int:
        """The lowest token limit that the server accepts for this request."""
        return whole_number(self.document.get("min_tokens")) or 1

    @property
    def thinking_budget(self) -> int:
        """The most tokens that it lets the model think for; 0 if it does not say."""
        return max(0, *(whole_number(self._at(*path)) or 0 for path in _THINKING_BUDGETS))

    @property
    def forbids_thinking(self) -> bool:
        return any(whole_number(self._at(*path)) == 0 for path in _THINKING_BUDGETS)

    @property
    def thinking_switches(self) -> str:
        """The settings that may decide whether the prompt's template opens a thought."""
        return repr((type(self).__name__, self.is_plain_text, *map(self.document.get, _THINKING_SWITCHES)))[:400]

    def ignored_limits(self, tokens: int, cap: int | None) -> set[str]:
        """Return the limits that the server cannot have read, given that it wrote so many tokens."""
        return set()

    def capped(self, cap: int) -> Document | None:
        """Return the document with every limit above `cap` lowered to it, or None if that changes nothing."""
        stated = {key: whole_number(value) for key, value in self._limits().items()}
        if not stated:
            fits = self._implied_limit is not None and self._implied_limit <= cap
            return None if fits else self._with_limits(self._ignored_above(cap) | {self.limit_keys[-1]: cap})
        lowered = {key: cap for key, own in stated.items() if own is not None and (own > cap or own == _UNLIMITED)}
        return self._with_limits(lowered) if lowered else None

    def limited_to(self, tokens: int) -> Document:
        """Return the document for the rest of an answer, which has `tokens` left and no least length of its own."""
        return {key: value for key, value in (self.capped(tokens) or self.document).items() if key != "min_tokens"}

    def streaming(self, document: Document) -> Document:
        return document | {"stream": True}

    def continued(self, text: str) -> Document | None:
        """Return the document that asks for the rest of an answer which begins with `text`, or None if none can."""
        return with_last_message(self.document, "messages", {"role": "assistant", "content": text})

    def with_instruction(self, text: str) -> Document | None:
        """Return the document with `text` after the user's last words, or None if the prompt does not end with them.

        All that was in the prompt stays in front of it, so the server's prefix cache still matches.
        """
        return with_user_text(self.document, "messages", text, "text")

    def with_thinking(self, limit: ThinkingLimit, tokens: int) -> Document | None:
        """Return the document with thinking limited in this way, or None if the API has no such way."""
        fields = self._thinking_fields(limit, tokens)
        return merged(self.document, fields) if fields else None

    def _thinking_fields(self, limit: ThinkingLimit, tokens: int) -> Document | None:
        return None

    def without_tool_calls(self) -> Document | None:
        """Return the document with tool calls turned off, or None if it offers no tools."""
        return self.document | {"tool_choice": self.no_tools} if self.document.get("tools") else None

    def without_tools(self) -> Document:
        return {key: value for key, value in self.document.items() if key not in _TOOL_KEYS}

    def reply_with(self, whole: Any) -> Reply | None:
        """Return a ready-made answer as a reply, streamed if that is what the caller asked for."""
        if not self.knows_shape:  # a client that expects events reads plain JSON as an empty answer
            return None
        if not self.streamed:
            return json_reply(whole)
        answer = self.new_answer()
        try:
            body = answer.encode(self.events_of(whole)) + answer.closing
        except MALFORMED:  # not this API's answer, so the application must know what to do with it
            body = answer.encode([whole if isinstance(whole, dict) else {"data": whole}]) + answer.closing
        return Reply(200, [(h.CONTENT_TYPE, self.framing.media_type + b"; charset=utf-8")], body)

    def answer_in(self, whole: Document | None, *, starts_in_thought: bool = False) -> Answer | None:
        """Read an unstreamed answer, or return None if it has some other shape."""
        answer = self.new_answer()
        answer.starts_in_thought = starts_in_thought
        try:
            for event in self.events_of(whole or {}):
                answer.feed(event)
        except MALFORMED:
            return None
        return None if answer.garbled and answer.error is None else answer

    @staticmethod
    def skim(raw_answer: bytes) -> tuple[bool, bool]:
        """Whether an answer that is too large or too strange to read failed, and whether it stopped at a limit."""
        has_failed = any(map(errors.is_failed_ending, _FINISH_REASON.findall(raw_answer)))
        return has_failed, _STOPPED_AT_A_LIMIT.search(raw_answer) is not None

    def as_stopped_at_limit(self, raw_answer: bytes, answer: Answer | None) -> bytes:
        """Return an unstreamed answer that the cap has ended, with a finish reason that says so."""
        return raw_answer

    def _at(self, *path: str) -> object:
        value: object = self.document
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def _format_in(self, key: str) -> object:
        """Return a block's `format`. A block too large to have been parsed can only be holding a schema."""
        return isinstance(self.document.get(key), Unparsed) or self._at(key, "format")

    @property
    def _implied_limit(self) -> int | None:
        return None if IMPLIED in self._ignored else self.default_limit

    def _ignored_above(self, cap: int) -> Document:
        """Lower the limits that this server ignores too, in case another replica does read them."""
        return {key: cap for key in self._ignored if (whole_number(self.document.get(key)) or 0) > cap}

    def _limits(self) -> Document:
        return present({key: self.document.get(key) for key in self.limit_keys if key not in self._ignored})

    def _with_limits(self, limits: Document) -> Document:
        return self.document | limits

    @property
    def _tool_mode(self) -> object:
        choice = self.document.get("tool_choice") or self.document.get("function_call") or "auto"
        return (choice.get("mode") or choice.get("type")) if isinstance(choice, dict) else choice

    def _is_structured(self) -> bool:
        return (
            self._tool_mode not in ("auto", "none")
            or self._asks_for_json(self.document.get("response_format"))
            or any(map(self.document.get, _CONSTRAINTS))
        )

    @staticmethod
    def _asks_for_json(answer_format: object) -> bool:
        return bool(answer_format) and not (isinstance(answer_format, dict) and answer_format.get("type") == "text")

    @staticmethod
    def _new_id(prefix: str) -> str:
        return prefix + uuid.uuid4().hex

    @abstractmethod
    def new_answer(self) -> Answer: ...

    @abstractmethod
    def compose(self, text: str, reason: StopReason = "stop") -> Document:
        """Return an unstreamed answer that says `text`."""

    @abstractmethod
    def events_of(self, whole: Document) -> list[Document]:
        """Return the events of the stream that would have carried an unstreamed answer."""
