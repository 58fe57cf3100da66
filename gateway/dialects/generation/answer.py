"""An answer under way: what its events have said so far, and how to end it validly."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from gateway.core.body import Document, parse
from gateway.core.failures import UpstreamFailed
from gateway.dialects import sse

# On every ending that the gateway writes, so a caller can tell it from the server's own.
NOTE_KEY = "x_budget"
# What reading an event of an unexpected shape raises.
MALFORMED = (TypeError, KeyError, IndexError, AttributeError, ValueError)

_BYTES_FOR_A_PIECE = 60
_MOST_TOKENS = 100_000_000


class Answer(ABC):
    ends_with_body: ClassVar[bool] = False  # the protocol has no closing event
    closing: ClassVar[bytes] = b""  # what follows the last event that matters
    names_events: ClassVar[bool] = False
    plain_token: ClassVar[re.Pattern[bytes] | None] = None  # one whole event that adds text and ends nothing

    def __init__(self, choices: int, prompt_tokens_guess: int) -> None:
        self.choices = choices
        self.prompt_tokens_guess = prompt_tokens_guess
        self.pieces = 0  # a floor on the tokens so far, since one event may carry several
        self._characters = self._other_bytes = 0
        self.counted_tokens: int | None = None  # the server's own count
        self.counted_prompt_tokens: int | None = None
        self.has_tool_call = False
        self.hit_limit = False
        self.finished = False  # the model has stopped
        self.ended = False  # and the stream has said all that it will
        self.garbled = False  # some event could not be read, so `whole` might lack something
        self.error: Document | None = None

    def read(self, raw_event: bytes) -> bool:
        """False for a ping. Raises Failure for an error in a form that client libraries would not notice."""
        data = sse.data_of(raw_event)
        if data == b"[DONE]":
            self.garbled |= not self.finished  # nothing says why it stopped
            self.finished = self.ended = True
        elif data is not None and (event := parse(data)) is not None:
            characters = self._characters
            self.feed(event)
            if self._characters == characters:  # a tool's arguments, say, of which any part may be kept
                self._other_bytes += len(data)
        elif data is not None:
            self.garbled = True
        if self.error is None and sse.is_error(raw_event):
            raise UpstreamFailed("upstream_error", "The upstream reported an error in its stream.")
        return data is not None

    def tokens(self, cap: int | None) -> int:
        """The server's count, or else an estimate that errs low, since a pace is learned from it."""
        return self.pieces if self.counted_tokens is None else self.counted_tokens

    @property
    def longest(self) -> int:
        """About how many tokens the longest choice has."""
        return (self.counted_tokens if self.choices == 1 else None) or -(-self.pieces // self.choices)

    def feed(self, event: Document) -> None:
        try:
            if event.get("error") or event.get("type") == "error" or event.get("object") == "error":
                self.error = event
            else:
                self._feed(event)
        except MALFORMED:
            self.garbled = True

    def _count(self, text: str) -> None:
        self.pieces += len(str.split(text)) or 1
        self._characters += len(text)

    @property
    def kept_bytes(self) -> int:
        """Roughly."""
        return self._characters + self._other_bytes + _BYTES_FOR_A_PIECE * self.pieces

    @property
    def may_end_here(self) -> bool:
        """Whether the body's end would be the answer's. Of a stream in an unknown form, nothing else can be said."""
        return self.finished or self.ends_with_body or (self.garbled and not self.pieces)

    @property
    def has_text(self) -> bool:
        """Reasoning is not an answer, also where the server leaves it inside <think> tags."""
        for text in self._texts():
            answer = text.partition("</think>")[2] if text.lstrip().startswith("<think>") else text
            if answer.strip():
                return True
        return False

    @property
    def text(self) -> str:
        return next(iter(self._texts()), "")

    @property
    def error_status(self) -> int:
        """The status that the server would have given its error, had it not already said 200."""
        details = (self.error or {}).get("error")
        code = details.get("code") if isinstance(details, dict) else None
        return code if isinstance(code, int) and 400 <= code <= 599 else 502

    def reached(self, cap: int) -> bool:
        """Whether a finished answer stopped at this cap, rather than by itself or at the context's end."""
        counted = self.counted_tokens if self.choices == 1 else None
        return self.hit_limit and (counted is None or counted >= cap)

    def cut(self, reason: str, tokens: int) -> bytes:
        """End the answer here. `tokens` is the best count there is without the server's."""
        events = self._ending({"cut": reason}, tokens)
        for event in events:
            self.feed(event)
        return self.encode(events) + self.closing

    def restate_as_capped(self) -> bytes | None:
        """A truthful last event, for a server that hides that it stopped at the cap."""
        return None

    def encode(self, events: list[Document]) -> bytes:
        return b"".join(sse.encode(event, event.get("type") if self.names_events else None) for event in events)

    @abstractmethod
    def _feed(self, event: Document) -> None: ...

    @abstractmethod
    def _texts(self) -> list[str]: ...

    @abstractmethod
    def _ending(self, note: Document, tokens: int) -> list[Document]: ...

    @abstractmethod
    def whole(self) -> Document:
        """The unstreamed form of a finished or cut answer."""

    @abstractmethod
    def error_event(self, status: int, code: str, message: str) -> bytes: ...


def present(fields: Document) -> Document:
    return {key: value for key, value in fields.items() if value is not None}


def whole_number(value: Any) -> int | None:
    is_whole = type(value) is int or (isinstance(value, float) and value.is_integer())
    return int(value) if is_whole else None


def token_count(value: Any) -> int | None:
    """None unless a server could mean it, since paces and metrics are made of it."""
    count = whole_number(value)
    return count if count is not None and 0 <= count <= _MOST_TOKENS else None
