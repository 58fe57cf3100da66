"""Assembles a chat or text completion from its stream's chunks, each of which holds a list of choices."""

import re
from dataclasses import dataclass, field
from itertools import accumulate
from typing import ClassVar

from gateway.core.bodies.body import Document, parse
from gateway.protocols.budget_field import NOTE_KEY
from gateway.protocols.errors import openai_error
from gateway.protocols.framing import token_pattern
from gateway.protocols.generation.answer import Answer, StopReason, Usage, merge, token_count
from gateway.protocols.openai.token_runs import texts_of

MAX_CHOICES = 1024  # memory bound
ONLY_IN_CHUNKS = ("choices", "usage", "obfuscation")
_CONTENT, _REASONING = ("content", "refusal"), ("reasoning", "reasoning_content")
_IDENTITY = ("id", "created", "model")


@dataclass(slots=True)
class _Choice:
    fields: Document = field(default_factory=dict)
    message: Document = field(default_factory=dict)
    texts: dict[str, list[str]] = field(default_factory=lambda: {"content": []})
    tool_calls: dict[int, Document] = field(default_factory=dict)
    usage: Document | None = None

    def whole(self, *, chat: bool) -> Document:
        texts = {key: "".join(parts) for key, parts in self.texts.items()}
        if not chat:
            return {"logprobs": None, "finish_reason": "stop", **self.fields, "text": texts["content"]}
        message = {"role": "assistant", **self.message, **texts}
        if self.tool_calls:
            message["tool_calls"] = [call for _, call in sorted(self.tool_calls.items())]
        if len(message) > 2 and not message["content"]:
            message["content"] = None
        return {"logprobs": None, "finish_reason": "stop", **self.fields, "message": message}


class ChoicesAnswer(Answer):
    requires_last_event = False
    error_document = staticmethod(openai_error)
    closing = b"data: [DONE]\n\n"
    plain_token: ClassVar[re.Pattern[bytes]] = token_pattern(
        '"finish_reason":null', '"(?:content|text|reasoning|reasoning_content)":"[^"]'
    )

    def __init__(self, choices: int, prompt_tokens_guess: int, *, chat: bool, wants_usage: bool) -> None:
        super().__init__(choices, prompt_tokens_guess)
        self._chat = chat
        self._wants_usage = wants_usage
        self._choices: dict[int, _Choice] = {}
        self._last_finished: int | None = None
        self._usage_after: dict[int, Document] = {}
        self._is_counted = False  # the usage is of all that has been written
        self._changed_reason = self._has_reason_field = False

    def read_all(self, chunks: list[bytes]) -> list[int]:
        """Tokens that differ only in their text are read as one, so that their JSON is not parsed for each."""
        counts = super().read_all(chunks[:1])
        is_plain = (
            len(chunks) > 1 and len(self._choices) == 1 and self.has_text and self.plain_token.fullmatch(chunks[0])
        )
        if not (is_plain and (texts := texts_of(chunks))):
            return counts + super().read_all(chunks[1:])
        counts = list(accumulate([len(text.split()) or 1 for text in texts[1:]], initial=self.pieces))
        self._feed_delta(next(iter(self._choices.values())), {"content": "".join(texts[1:])})
        self.text_pieces, self.pieces = self.text_pieces + counts[-1] - self.pieces, counts[-1]
        return counts

    def _feed(self, event: Document) -> None:
        head, pieces = self.head, self.pieces
        for key, value in event.items():
            if value is not None and not (head.get(key) and (not value or key in _IDENTITY)):
                head[key] = value
        parts, usage = event.get("choices") or (), event.get("usage")
        usage = usage if usage and (usage.get("prompt_tokens") or usage.get("completion_tokens")) else None
        for part in parts:
            choice = self._feed_choice(part)
            choice.usage = usage or choice.usage
        if self.pieces > pieces:
            self._is_counted = self.is_summed_up = False
        if usage:
            self.counted_tokens = token_count(usage["completion_tokens"])
            self.counted_prompt_tokens = token_count(usage.get("prompt_tokens"))
            self._is_counted = self.finished and (not parts or len(self._choices) == 1)
            self.is_summed_up = not parts and self.pieces > 0
            if not parts and self._last_finished is not None:
                self._usage_after[self._last_finished] = dict(usage)
        elif self.pieces > pieces:  # a count that has fallen behind is worse than none
            self.counted_tokens = None

    def _feed_choice(self, part: Document) -> _Choice:
        index, pieces = int(part.get("index") or 0), self.pieces
        choice = self._choices.get(index)
        if choice is None:
            if len(self._choices) >= MAX_CHOICES:
                raise ValueError("too many choices")
            choice = self._choices[index] = _Choice({"index": index})
            self.finished = False
        for key, value in part.items():
            if value is None or key in ("index", "finish_reason", "message"):
                continue
            if key == "delta":
                self._feed_delta(choice, value)
            elif key == "text":
                if not (part.get("delta") or {}).get("content"):  # some servers give it both ways
                    self._feed_delta(choice, {"content": value})
            else:
                # How the fragments of an unknown text or list add up is not known.
                is_fragment = value and (key == "logprobs" or isinstance(value, list | str))
                self.garbled |= bool(is_fragment and choice.fields.get(key) and choice.fields[key] != value)
                merge(choice.fields, {key: value})
        if message := part.get("message"):
            self._feed_message(choice, message)
        if self.pieces > pieces and choice.fields.pop("finish_reason", None):
            self.resumed, self.finished = True, False
        self._has_reason_field = "finish_reason" in part
        if reason := part.get("finish_reason"):
            self._finish(choice, reason)
        return choice

    def _finish(self, choice: _Choice, reason: object) -> None:
        self._check_reason(reason)
        self._changed_reason |= choice.fields.get("finish_reason", reason) != reason
        choice.fields["finish_reason"], self._last_finished = reason, choice.fields["index"]
        self.hit_limit = any(each.fields.get("finish_reason") == "length" for each in self._choices.values())
        self.finished = not self._unfinished()

    def _feed_message(self, choice: _Choice, message: Document) -> None:
        """Take in a chunk's `message`, in which some servers repeat all text so far, with or without a delta."""
        new = {}
        for key, value in message.items():
            if key in _CONTENT or key in _REASONING:
                known = "".join(choice.texts.get(key, ()))
                self.garbled |= bool(value) and not value.startswith(known)
                new[key] = (value or "")[len(known) :]
            elif not (key in choice.message or (key == "tool_calls" and choice.tool_calls)):
                new[key] = value
        self._feed_delta(choice, new)

    def _feed_delta(self, choice: _Choice, delta: Document) -> None:
        for key, value in delta.items():
            if not value:
                continue
            if key in _CONTENT:
                self._count_content(value, choice.fields["index"])
                choice.texts.setdefault(key, []).append(value)
            elif key in _REASONING:
                self._count(value)
                choice.texts.setdefault(key, []).append(value)
            elif key in ("tool_calls", "function_call"):
                self.pieces += 1
                self.has_tool_call = True
                if key == "function_call":
                    _extend_function(choice.message.setdefault(key, {}), value)
                else:
                    _extend_tool_calls(choice.tool_calls, value)
            else:
                self.pieces += key == "audio"
                # How the fragments of an unknown field add up is unknown too.
                self.garbled |= key in choice.message and key != "role"
                choice.message[key] = value

    @property
    def is_understood(self) -> bool:
        # vLLM up to 0.30 says `tool_calls` even of a call that a limit has cut short.
        calls = (call for choice in self._choices.values() for call in choice.tool_calls.values())
        return super().is_understood and all(map(_has_whole_arguments, calls))

    @property
    def is_in_doubt(self) -> bool:
        return self._changed_reason or not (self._is_counted and all(key in self.head for key in _IDENTITY))

    @property
    def may_omit_reason(self) -> bool:
        return not self._has_reason_field

    @property
    def is_only_thinking(self) -> bool:
        return super().is_only_thinking and not any("audio" in choice.message for choice in self._choices.values())

    @property
    def _choices_written(self) -> int:
        return max(len(self._choices), 1)  # some servers ignore `n`

    def _unfinished(self) -> list[int]:
        indexes = sorted({*range(self.choices), *self._choices})
        return [i for i in indexes if i not in self._choices or "finish_reason" not in self._choices[i].fields]

    def reached(self, cap: int) -> bool:
        return self.longest >= cap if self._unfinished() and not self.hit_limit else super().reached(cap)

    @property
    def text(self) -> str:
        return next(("".join(choice.texts["content"]) for choice in self._choices.values()), "")

    def end(self, usage: Usage, reason: StopReason = "length") -> bytes:
        if self.finished or self.resumed:  # this server gives a finish reason before it has finished
            for choice in self._choices.values():
                choice.fields.pop("finish_reason", None)
        return super().end(usage, reason)

    def _chunk(self, **fields: object) -> Document:
        return {key: self.head[key] for key in ("id", "object", "created", "model") if key in self.head} | fields

    def _part(self, index: int, text: str, reason: str | None) -> Document:
        # A choice that has not begun still needs its role.
        delta = {"content": text} if text else {}
        delta = delta if index in self._choices else {"role": "assistant", "content": text}
        return {"index": index, **({"delta": delta} if self._chat else {"text": text}), "finish_reason": reason}

    def _text_events(self, text: str) -> list[Document]:
        return [self._chunk(choices=[self._part(index, text, None)]) for index in self._unfinished() or [0]]

    @property
    def _states_usage(self) -> bool:
        return self._wants_usage

    def _ending(self, note: Document, usage: Usage, reason: StopReason) -> list[Document]:
        parts = (self._part(index, "", reason) for index in self._unfinished())
        events = [self._chunk(choices=[part]) | {NOTE_KEY: note} for part in parts]
        return [*events, self._chunk(choices=[], usage=_stated(usage))] if self._wants_usage else events

    def _usage_so_far(self, tokens: int) -> Usage:
        """vLLM can count as it goes, but other servers only at the end."""
        running = [choice.usage for choice in self._choices.values() if choice.usage]
        if self._is_counted and len(self._choices) == 1:
            return super()._usage_so_far(tokens)
        if not len(running) == len(self._choices) > 0:
            return Usage(tokens, self.prompt_tokens_guess, is_counted=False)
        tokens = sum(token_count(usage.get("completion_tokens")) or 0 for usage in running)
        return Usage(tokens, token_count(running[0].get("prompt_tokens")) or self.prompt_tokens_guess, is_counted=True)

    def _whole(self) -> Document:
        whole = {key: value for key, value in self.head.items() if key not in ONLY_IN_CHUNKS}
        whole["object"] = "chat.completion" if self._chat else "text_completion"
        whole["choices"] = [self._choices[index].whole(chat=self._chat) for index in sorted(self._choices)]
        # vLLM sums the choices once, at the end. llama-server counts each, and unstreamed reports the first.
        first = self._choices.get(0)
        usage = self._usage_after.get(0) or next(iter(self._usage_after.values()), None) or (first and first.usage)
        if not usage:
            usage = _stated(self.usage(self.pieces))
            whole[NOTE_KEY] = whole.get(NOTE_KEY, {}) | {"usage": "estimated"}
        return whole | {"usage": usage}


def _stated(usage: Usage) -> Document:
    total = usage.prompt_tokens + usage.tokens
    return {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.tokens, "total_tokens": total}


def _has_whole_arguments(call: Document) -> bool:
    arguments = call["function"]["arguments"]
    return not arguments or parse(arguments.encode(errors="replace")) is not None


def _extend_tool_calls(calls: dict[int, Document], fragments: list[Document]) -> None:
    for position, fragment in enumerate(fragments):
        call = calls.setdefault(int(fragment.get("index", position)), {})
        if fragment.get("id") and call.get("id", fragment["id"]) != fragment["id"]:
            raise ValueError("two tool calls share an index")
        call.update({key: value for key, value in fragment.items() if value and key not in ("index", "function")})
        _extend_function(call.setdefault("function", {}), fragment.get("function") or {})


def _extend_function(function: Document, fragment: Document) -> None:
    arguments = function.pop("arguments", "")
    arguments += fragment.get("arguments") or ""  # with no other reference to it, CPython need not copy it
    function.update({key: value for key, value in fragment.items() if value}, arguments=arguments)
