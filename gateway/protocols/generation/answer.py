"""Accumulates a generated answer from its stream's events, and ends it validly when it is cut."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Literal, NamedTuple

from gateway.core.bodies.body import Document, parse
from gateway.protocols import errors
from gateway.protocols.budget_field import NOTE_KEY
from gateway.protocols.framing import DONE, SSE, Framing
from gateway.protocols.generation.reasoning import ReasoningFilter

# What reading an event of an unexpected shape raises.
MALFORMED = (TypeError, KeyError, IndexError, AttributeError, ValueError)

_BYTES_FOR_A_PIECE = 60  # about the overhead of one short string in a list, in CPython
_TAIL = 64  # chosen: characters, more than a number has
_MAX_TOKENS = 100_000_000  # chosen: far more than any model's context
_QUOTED_NUMBER = re.compile(r"\s*[-+]?[0-9]{1,18}(\.0*)?\s*")

StopReason = Literal["stop", "length", "content_filter"]  # as chat completions spell them


class Usage(NamedTuple):
    tokens: int
    prompt_tokens: int
    is_counted: bool  # by the server; otherwise it is estimated


class Answer(ABC):
    framing: ClassVar[Framing] = SSE
    ends_with_body: ClassVar[bool] = False  # the protocol has no closing event
    requires_last_event: ClassVar[bool] = True  # with the reason; otherwise some servers just close the stream
    closing: ClassVar[bytes] = b""  # what follows the last event that matters
    names_events: ClassVar[bool] = False
    plain_token: ClassVar[re.Pattern[bytes] | None] = None  # one whole event that adds text and ends nothing
    usual_error_status: ClassVar[int | None] = None  # of an error that states none
    error_document = staticmethod(errors.plain_error)

    def __init__(self, choices: int, prompt_tokens_guess: int) -> None:
        self.choices = choices
        self.prompt_tokens_guess = prompt_tokens_guess
        self.starts_in_thought = False  # the prompt's template has opened one
        self.pieces = 0  # a floor on the tokens so far, since one event may carry several
        self.text_pieces = 0  # those of them that are the answer's text, and not reasoning
        self.text_length = 0  # in characters
        self.tail = ""  # the end of the text, which costs nothing to look at
        self._characters = self._other_bytes = 0
        self._filters: dict[int, ReasoningFilter] = {}
        self.head: Document = {}  # the fields that each event repeats, such as the id
        self.note: Document = {}  # what the gateway has done to it, for `x_budget`
        self.final_usage: Usage | None = None  # set when the gateway ends it, since its events then lag behind
        self._has_event = False
        self.counted_tokens: int | None = None  # the server's own count
        self.counted_prompt_tokens: int | None = None
        self.has_tool_call = False
        self.hit_limit = False
        self.is_filtered = False  # a content filter objected, and unstreamed the server may withhold the text
        self.finished = False  # a finish reason has come, and no output since
        self.resumed = False  # output has come after a finish reason
        self.is_summed_up = False  # an event with nothing but the usage has come, and no output since
        self.ended = False  # the stream has said all that it will
        self.garbled = False  # some event could not be read, so `whole` might lack something
        self.error: Document | None = None
        self.is_error_hidden = False  # it came in a form on which client libraries would not raise

    def read(self, raw_event: bytes) -> bool:
        """Take in one raw event. Return False if it has no data, as a ping has none."""
        data = self.framing.data_of(raw_event)
        if data == DONE:
            self._close()
        elif data is not None and (event := parse(data)) is not None:
            characters = self._characters
            self.feed(event)
            if self._characters == characters:  # a tool's arguments, say, of which any part may be kept
                self._other_bytes += len(data)
        elif data is not None:
            self.garbled = True
        if self.error is None and (said := self.framing.error_of(raw_event)) is not None:
            details = parse(said) or {"message": said.decode(errors="replace")}
            self.error, self.is_error_hidden = details if "error" in details else {"error": details}, True
        return data is not None

    def read_all(self, chunks: list[bytes]) -> list[int]:
        """Take in whole events with their separators, and return the count of `pieces` after each chunk."""
        counts = []
        for chunk in chunks:
            for raw_event in chunk.split(self.framing.separator)[:-1]:
                self.read(raw_event)
            counts.append(self.pieces)
        return counts

    def feed(self, event: Document) -> None:
        self._has_event = True
        try:
            if errors.is_error(event):
                self.error = event
            else:
                self._feed(event)
        except MALFORMED:
            self.garbled = True

    def _close(self) -> None:
        """End the answer at the API's closing event."""
        if not (self.finished or self.pieces or self.garbled):
            self._fail({"message": "The upstream ended its stream before its answer had begun."})
        self.garbled |= not self.finished  # nothing says why it stopped
        self.finished = self.ended = True

    def _fail(self, details: Document) -> None:
        self.error, self.is_error_hidden = {"error": details}, True

    def _check_reason(self, reason: object) -> None:
        self.is_filtered |= reason == "content_filter"
        if reason and errors.is_failed_ending(reason):
            self._fail({"message": f"The upstream ended its answer with the reason {str(reason)[:80]!r}."})

    def _count(self, text: str) -> None:
        self.pieces += len(str.split(text)) or 1
        self._characters += len(text)

    def _count_content(self, text: str, choice: int = 0) -> None:
        """Count text that the user is meant to read, as opposed to reasoning or a tool's arguments."""
        pieces = self.pieces
        self._count(text)
        if choice not in self._filters:
            self._filters[choice] = ReasoningFilter(starts_inside=self.starts_in_thought)
        self._filters[choice].feed(text)
        self.text_length, self.tail = self.text_length + len(text), self.tail[-_TAIL:] + text
        self.text_pieces = self.text_pieces + self.pieces - pieces if self.has_text else 0

    def tokens(self, cap: int | None) -> int:
        """Return the server's token count, or else an estimate that errs low, since a pace is learned from it."""
        return self.pieces if self.counted_tokens is None else self.counted_tokens

    @property
    def longest(self) -> int:
        """About how many tokens the longest choice has."""
        choices = self._choices_written
        return (self.counted_tokens if choices == 1 else None) or -(-self.pieces // choices)

    @property
    def _choices_written(self) -> int:
        return self.choices

    @property
    def kept_bytes(self) -> int:
        """Roughly how much memory the answer holds."""
        return self._characters + self._other_bytes + _BYTES_FOR_A_PIECE * self.pieces

    @property
    def may_end_here(self) -> bool:
        """Whether the body's end would be the answer's. Of a stream in an unknown form, nothing else can be said."""
        return self.finished or self.is_summed_up or (self.ends_with_body and self._has_event) or self.garbled

    @property
    def may_omit_reason(self) -> bool:
        """Whether its events look like those of a server that never gives a finish reason."""
        return False

    @property
    def is_understood(self) -> bool:
        """Whether a stream that is over gave all of its answer, and why it stopped."""
        return not self.garbled and (self.finished or self.ends_with_body)

    @property
    def is_in_doubt(self) -> bool:
        """Whether `whole` has all of the text, and yet may differ from the server's own, say in its usage."""
        return False

    @property
    def has_text(self) -> bool:
        """Whether any of the answer's text has come. Reasoning does not count, even if it is left in the text."""
        return any(each.has_answer for each in self._filters.values())

    @property
    def is_only_thinking(self) -> bool:
        return not (self.has_text or self.has_tool_call)

    @property
    def started_in_thought(self) -> bool | None:
        """Whether its text closed a thought that it had not opened; None if it stopped too soon to tell."""
        if any(each.closed_without_opening for each in self._filters.values()):
            return True
        return False if self._filters and self.finished and not self.hit_limit and self.error is None else None

    @property
    def error_status(self) -> int | None:
        """The status that the server would have given its error, had it not already said 200; None if unknown."""
        return errors.status_of(self.error or {}) or (None if self.is_error_hidden else self.usual_error_status)

    @property
    def error_message(self) -> str:
        details = (self.error or {}).get("error")
        return str((details.get("message") if isinstance(details, dict) else details) or "The upstream failed.")

    def reached(self, cap: int) -> bool:
        """Whether a finished answer stopped at this cap, rather than by itself or at the context's end."""
        counted = self.counted_tokens if self._choices_written == 1 else None
        return self.hit_limit and (counted is None or counted >= cap)

    def usage(self, tokens: int) -> Usage:
        """Return the usage so far. `tokens` is the best count there is without the server's."""
        return self.final_usage or self._usage_so_far(tokens)

    def _usage_so_far(self, tokens: int) -> Usage:
        prompt_tokens = self.counted_prompt_tokens or self.prompt_tokens_guess
        return Usage(self.counted_tokens or tokens, prompt_tokens, self.counted_tokens is not None)

    def say(self, text: str) -> bytes:
        """Add text to the answer, and return the events that carry it."""
        return self._written(self._text_events(text)) if text else b""

    def cut(self, reason: str, tokens: int) -> bytes:
        self.note = self.note | {"cut": reason}
        return self.end(self.usage(tokens))

    def end(self, usage: Usage, reason: StopReason = "length") -> bytes:
        """End the answer here, with its note."""
        return self._end_with(usage, reason) + self.closing

    def mark_capped(self, last_events: list[bytes], tokens: int) -> bytes:
        """Add the cap's note to `last_events`, which begin with the one that finished the answer, if any did."""
        self.note = self.note | {"cut": "cap"}
        self._saw_cap()
        if last_events and (finishing := self.with_note(last_events[0])) is not None:
            return b"".join([finishing, *last_events[1:]])
        return b"".join([self._end_with(self.usage(tokens), "length"), *last_events])

    def _saw_cap(self) -> None:  # noqa: B027
        """Correct the finish reason of a server that does not say when a limit has stopped it."""

    def with_note(self, raw_event: bytes) -> bytes | None:
        """Return the event that finished the answer with the note added, or None if it has no place for one."""
        finishing = parse(self.framing.data_of(raw_event.removesuffix(self.framing.separator)) or b"")
        return None if finishing is None else self.encode([self._noted(finishing)])

    def _noted(self, finishing: Document) -> Document:
        return finishing | {NOTE_KEY: self.note}

    def _end_with(self, usage: Usage, reason: StopReason) -> bytes:
        self.final_usage = usage
        note = self.note | {"usage": "estimated"} if self._states_usage and not usage.is_counted else self.note
        return self._written(self._ending(note, usage, reason))

    @property
    def _states_usage(self) -> bool:
        return True

    def _written(self, events: list[Document]) -> bytes:
        for event in events:
            self.feed(event)
        return self.encode(events)

    def whole(self) -> Document:
        """Return the unstreamed form of a finished or cut answer."""
        whole = self._whole()
        return whole | {NOTE_KEY: whole.get(NOTE_KEY, {}) | self.note} if self.note else whole

    def encode(self, events: list[Document]) -> bytes:
        return b"".join(self.framing.encode(each, each.get("type") if self.names_events else None) for each in events)

    def error_event(self, status: int, code: str, message: str) -> bytes:
        return self.encode([self.error_document(status, code, message)])

    @property
    @abstractmethod
    def text(self) -> str:
        """The text of the first choice."""

    @abstractmethod
    def _feed(self, event: Document) -> None: ...

    @abstractmethod
    def _text_events(self, text: str) -> list[Document]: ...

    @abstractmethod
    def _ending(self, note: Document, usage: Usage, reason: StopReason) -> list[Document]: ...

    @abstractmethod
    def _whole(self) -> Document: ...


def merge(known: Document, fields: Document) -> None:
    """Copy fields into `known`. A blank one, as in a content filter's event, never replaces a real one."""
    for key, value in fields.items():
        if value or (value is not None and key not in known):
            known[key] = value


def lacks(last: Document, earlier: Document) -> bool:
    """Whether an event that should restate everything leaves out something that was said before."""
    return any(value and last.get(key) in (None, "") for key, value in earlier.items())


def whole_number(value: Any) -> int | None:
    """Read an integer as vLLM and SGLang do, which take 900.0 and "900" for 900."""
    if isinstance(value, str) and _QUOTED_NUMBER.fullmatch(value):
        return int(value.partition(".")[0])
    return int(value) if type(value) is int or (isinstance(value, float) and value.is_integer()) else None


def token_count(value: Any) -> int | None:
    """Read a token count. An implausible one is None, since paces and metrics are made of it."""
    count = whole_number(value)
    return count if count is not None and 0 <= count <= _MAX_TOKENS else None
