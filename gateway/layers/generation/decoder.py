"""Turns a token stream's bytes into events, and measures them. It does no I/O, and observe mode uses it too."""

from gateway.core import Call, Outcome, now
from gateway.core.failures import Unexplained
from gateway.core.reply import Sink
from gateway.forecast.pace_meter import PaceMeter
from gateway.layers.generation.attempt import GenerationAttempt
from gateway.layers.generation.events import Event, EventKind
from gateway.protocols.framing import Splitter

# Between tokens the processor's caches go cold, so reading one by itself costs several times what it does in a batch.
# Plain tokens therefore pass unread, and are read before anything depends on them. Both limits are memory bounds.
_MAX_UNREAD, _MAX_BYTES_EACH = 64, 1024


class Decoder:
    def __init__(self, call: Call, attempt: GenerationAttempt) -> None:
        self._call, self._attempt, self.answer = call, attempt, attempt.new_answer()
        self._meter = PaceMeter(attempt.pace, attempt.work, attempt.sent_at, self.answer.choices, call.branch.paced)
        self._splitter = Splitter(self.answer.framing)
        self._unread: list[tuple[bytes, float, int]] = []
        self._room = 0  # for more unread tokens
        self._ended_in_an_event = False

    @property
    def held_bytes(self) -> int:
        return self.answer.kept_bytes + self._splitter.held_bytes

    def passes_unread(self, chunk: bytes, arrived_at: float, sink: Sink | None = None) -> bool:
        """The fast path: True if `chunk` is one whole event that only adds text, and any `sink` has taken it.

        It must then not be fed.
        """
        if not (self._room and len(chunk) <= _MAX_BYTES_EACH and self._is_plain(chunk)) or (sink and not sink(chunk)):
            return False
        self._room -= 1
        self._unread.append((chunk, arrived_at, self._attempt.replica.load))
        return True

    def catch_up(self) -> None:
        """Reads the tokens that have passed unread."""
        unread, self._unread, self._room = self._unread, [], 0
        counts = self.answer.read_all([chunk for chunk, _, _ in unread])
        for (_, arrived_at, load), pieces in zip(unread, counts, strict=True):
            self._meter.saw(arrived_at, pieces, load)

    def feed(self, chunk: bytes) -> list[Event]:
        """The events that `chunk` completes; b"" is the end of the body. Raises Failure."""
        self.catch_up()
        answer, events, pieces_before = self.answer, [], self.answer.pieces
        split = self._splitter.feed(chunk) if chunk else self._splitter.finish()
        self._ended_in_an_event = split is None
        for raw in split or ():
            pieces = answer.pieces
            is_data = answer.read(raw)
            has_tokens = answer.pieces > pieces
            # A hidden error is replaced with one that clients raise, and nothing is sent before there is an answer.
            has_content = is_data or (answer.pieces and raw.strip())
            if has_tokens or (has_content and not answer.is_error_hidden):
                kind = EventKind.TOKENS if has_tokens else EventKind.OTHER if is_data else EventKind.PING
                events.append(Event(raw + answer.framing.separator, kind, answer.finished, answer.text_length))
            if answer.ended or answer.error is not None:
                break
        if answer.pieces > pieces_before:
            self._saw_tokens(are_first=not pieces_before)
        is_writing = not (answer.finished or self._attempt.output.is_thinking)
        if is_writing and answer.plain_token is not None and self._splitter.is_between_events:
            self._is_plain = answer.plain_token.fullmatch
            self._room = int(min(self._meter.arrivals_that_can_wait, _MAX_UNREAD))
        return events

    def _saw_tokens(self, *, are_first: bool) -> None:
        attempt, generation = self._attempt, self._attempt.generation
        attempt.replica.answered_at = now()
        self._meter.saw(now(), self.answer.pieces, attempt.replica.load)
        if are_first:
            attempt.output.has_tokens = not generation.streamed or generation.streams_each_token
        if are_first or attempt.output.is_thinking:
            self._call.begin_output(is_answer=not (attempt.spec.holds_reasoning and self.answer.is_only_thinking))

    def check_end(self) -> None:
        """Raises Failure if the body has ended before the answer."""
        if self._ended_in_an_event and not self._attempt.has_finished(self.answer):
            raise Unexplained("upstream_broke_off", "The upstream's stream ended in the middle of an event.")
        if not self._attempt.may_end(self.answer):
            raise Unexplained("upstream_broke_off", "The upstream's stream ended before its answer did.")

    def learn(self, _: Outcome) -> None:
        """Records what the stream showed. Call it when the upstream's reply closes."""
        self.catch_up()
        self._attempt.learn_from_stream(self.answer, self._meter)
