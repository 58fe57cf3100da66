"""Ollama's own `/api/chat` and `/api/generate`, which stream JSON Lines unless they are told not to."""

import re
from datetime import UTC, datetime
from typing import ClassVar

from gateway.core import Request
from gateway.core.bodies.body import MAX_PARSED_BYTES, Document, present
from gateway.protocols.budget_field import NOTE_KEY
from gateway.protocols.framing import JSON_LINES, token_pattern
from gateway.protocols.generation.answer import Answer, StopReason, Usage, lacks, merge, token_count, whole_number
from gateway.protocols.generation.edits import ThinkingLimit, with_suffix
from gateway.protocols.generation.request import Generation

_WRITTEN = ("message", "response", "thinking")
_PROMPT_KEYS = {"/api/chat": "messages", "/api/generate": "prompt"}
_NO_TIME = re.compile(r"[-+]?[0.][^1-9]*|0\.\d+s?|[\d.]{1,3}[mnuµ]s")  # under a second: 0, "0m0s", 0.5 or "1ms"
_KEEP_ALIVE = re.compile(rb"keep_alive", re.IGNORECASE)


def has_no_prompt(request: Request) -> bool:
    """Return whether a request has no prompt, and so only loads or unloads its model. Go matches keys in any case."""
    if request.route not in _PROMPT_KEYS or request.body is None:
        return False
    if request.document is None:  # Go reads the first JSON value, whatever follows it
        return _KEEP_ALIVE.search(bytes(request.body.content[:MAX_PARSED_BYTES])) is not None
    prompts = [value for key, value in request.document.items() if key.casefold() == _PROMPT_KEYS[request.route]]
    return not (prompts and all(prompts))


def without_unloading(request: Request) -> Request | None:
    """Return the request without a `keep_alive` that would unload its model, or None if it has none."""
    document = request.document or {}
    keys = [key for key in document if key.casefold() == "keep_alive" and _NO_TIME.fullmatch(str(document[key])[:20])]
    return request.with_document({key: value for key, value in document.items() if key not in keys}) if keys else None


def _saying(text: str, *, chat: bool) -> Document:
    return {"message": {"role": "assistant", "content": text}} if chat else {"response": text}


class OllamaAnswer(Answer):
    framing = JSON_LINES
    plain_token = token_pattern('"done":false', '"(?:content|response|thinking)":"[^"]', framing=JSON_LINES)
    usual_error_status = 500

    def __init__(self, prompt_tokens_guess: int, *, chat: bool) -> None:
        super().__init__(1, prompt_tokens_guess)
        self._chat, self._text_key = chat, "content" if chat else "response"
        self._texts: list[str] = []
        self._thoughts: list[str] = []
        self._tool_calls: list[Document] = []

    def _feed(self, event: Document) -> None:
        written = event.get("message") or {} if self._chat else event
        if text := written.get(self._text_key):
            self._count_content(text)
            self._texts.append(text)
        if thought := written.get("thinking"):
            self._count(thought)
            self._thoughts.append(thought)
        if calls := written.get("tool_calls"):
            self._tool_calls += calls
            self.pieces, self.has_tool_call = self.pieces + 1, True
        if self._chat:
            self.garbled |= any(written[key] for key in written.keys() - {"role", "content", "thinking", "tool_calls"})
        head = {key: value for key, value in event.items() if key not in _WRITTEN}
        if event["done"]:
            self._finish(head)
        merge(self.head, head)

    def _finish(self, last: Document) -> None:
        self.finished = self.ended = True
        self.garbled |= lacks(last, self.head)
        self._check_reason(reason := last.get("done_reason"))
        self.hit_limit = reason == "length"
        self.counted_tokens = token_count(last.get("eval_count"))
        self.counted_prompt_tokens = token_count(last.get("prompt_eval_count"))

    @property
    def is_in_doubt(self) -> bool:
        return self.counted_tokens is None or not all(key in self.head for key in ("model", "done_reason"))

    @property
    def text(self) -> str:
        return "".join(self._texts)

    def _text_events(self, text: str) -> list[Document]:
        names = {key: self.head[key] for key in ("model", "created_at") if key in self.head}
        return [names | _saying(text, chat=self._chat) | {"done": False}]

    def _ending(self, note: Document, usage: Usage, reason: StopReason) -> list[Document]:
        ending = {"done": True, "done_reason": reason, "eval_count": usage.tokens}
        counted = {"prompt_eval_count": usage.prompt_tokens} if usage.is_counted else {}
        return [self.head | _saying("", chat=self._chat) | ending | counted | {NOTE_KEY: note}]

    def _whole(self) -> Document:
        whole = self.head | _saying(self.text, chat=self._chat)
        more = present({"thinking": "".join(self._thoughts) or None, "tool_calls": self._tool_calls or None})
        return whole | ({"message": whole["message"] | more} if self._chat else more)


class OllamaChat(Generation):
    limit_keys = ("num_predict",)
    framing = JSON_LINES
    delta_keys = _WRITTEN
    streams_by_default = True
    is_chat: ClassVar[bool] = True

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        options = self.document.get("options")
        self._options: Document = options if isinstance(options, dict) else {}
        self.readable &= isinstance(options, dict | None)

    @property
    def is_plain_text(self) -> bool:
        # With no prompt it only loads or unloads the model.
        return super().is_plain_text and bool(self.document.get("messages" if self.is_chat else "prompt"))

    @property
    def _sampling(self) -> Document:
        return self._options

    def _stated(self, *keys: str) -> list[object]:
        return [value for key, value in self.document.items() if key.casefold() in keys]  # as Go matches keys

    def without_tool_calls(self) -> Document | None:
        return self.without_tools() if self.has_tools else None  # it has no tool_choice

    def _thinking_fields(self, limit: ThinkingLimit, tokens: int) -> Document | None:
        return None if limit == "budget" else {"think": False if limit == "none" else limit}

    def _limits(self) -> Document:
        limit = self._options.get("num_predict")
        return present({"num_predict": -1 if (whole_number(limit) or 0) < 0 else limit})  # -2 is no limit either

    def _with_limits(self, limits: Document) -> Document:
        return self.document | {"options": self._options | limits}

    def _is_structured(self) -> bool:
        return bool(self.document.get("format"))

    def new_answer(self) -> Answer:
        return OllamaAnswer(self._prompt_tokens_guess, chat=self.is_chat)

    def compose(self, text: str, reason: StopReason = "stop") -> Document:
        created_at = datetime.fromtimestamp(self.created, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        said = _saying(text, chat=self.is_chat)
        return {"model": self.model, "created_at": created_at, **said, "done": True, "done_reason": reason}

    def events_of(self, whole: Document) -> list[Document]:
        # Many callers take no text from the last line.
        first = {key: value for key, value in whole.items() if key in ("model", "created_at", *_WRITTEN)}
        last = {key: value for key, value in whole.items() if key not in _WRITTEN} | _saying("", chat=self.is_chat)
        return [first | {"done": False}, last] if first.keys() & _WRITTEN else [whole]


class OllamaGenerate(OllamaChat):
    is_chat = False
    always_continues = True

    def continued(self, text: str) -> Document | None:
        # Unless it is raw, the prompt becomes the user's turn of the template.
        return with_suffix(self.document, "prompt", text) if self.document.get("raw") else None

    def with_instruction(self, text: str) -> Document | None:
        is_users_turn = not (self.document.get("raw") or self.document.get("suffix"))
        return with_suffix(self.document, "prompt", f"\n\n{text}") if is_users_turn else None
