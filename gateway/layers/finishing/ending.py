"""Ends a shortened answer where a reader would: at its last sentence, list item, table row or line of code."""

import math
import re

from gateway.core import Call, Outcome, Reply, Service, now
from gateway.core.bodies.body import MAX_PARSED_BYTES, dump, parse
from gateway.core.failures import TimedOut
from gateway.core.reply import ClosedOnError, Sink
from gateway.layers.finishing.transcript import Transcript
from gateway.layers.generation.events import Event, EventKind, EventStream, Step
from gateway.layers.site import Site
from gateway.protocols.budget_field import NOTE_KEY
from gateway.protocols.generation import endings
from gateway.protocols.generation.answer import Answer
from gateway.protocols.generation.prose import TEXT_KEYS, end_text, is_prose
from gateway.protocols.generation.reasoning import answer_start
from gateway.protocols.generation.request import Generation

_HELD_TOKENS = 48  # chosen: about two sentences, so that the one under way when holding begins nearly always ends
_MIN_FOR_PACE = 4  # chosen: fewer gaps mostly measure timer jitter
# A token that may hold a digit, of any script. Other tokens can pass unread.
_MAY_HAVE_DIGIT = re.compile(rf'"(?:{"|".join(TEXT_KEYS)})": ?"(?:[^"\\]|\\.)*?(?:[0-9\x80-\xff]|\\u)'.encode())


def end_readably(site: Site) -> Service:
    inner, protocol, spec = site.inner(), site.protocol, site.route.generation
    if spec.finish is None or not (spec.may_cut and protocol.generates):
        return inner
    notice, stream_s = spec.finish.notice or "", site.stage.timeouts.stream_s

    async def ended(call: Call) -> Reply:
        reply, generation = await inner(call), protocol.generation(call.request)
        if generation is None or not generation.is_one_text:
            return reply
        with ClosedOnError(reply):
            if isinstance(reply.stream, EventStream):
                reply.stream = events = _HeldToPlaces(call, reply, reply.stream, notice, stream_s)
                while not (events.has_begun or events.is_over):  # until then, the fallback chain can still run
                    await events.advance()
            elif reply.stream is None and reply.outcome is Outcome.PARTIAL:
                _end_whole(call, reply, generation, notice)
        return reply

    return ended


def _ending(call: Call, reply: Reply, text: str, sent: int, notice: str) -> endings.Ending:
    """Where the text is to end, with the notice in its closing. Raises Failure if too little of it is left."""
    start = answer_start(text)
    if (ending := endings.ending(text[start:], max(sent - start, 0) if text[start:sent].strip() else 0)) is None:
        failure = TimedOut("no_answer_text", "Only a few words of the answer had time.")
        failure.output = reply.output
        raise failure.copy()
    length = max(start + ending.length, sent)
    call.trace.decide("ending", f"at the last {ending.place}, without {len(text) - length} characters")
    if notice and (ending.closing or ending.place in ("row", "line")):  # on that line it would break the Markdown
        notice = "\n\n" + notice.lstrip()
    return endings.Ending(length, ending.closing + notice, ending.place)


def _end_whole(call: Call, reply: Reply, generation: Generation, notice: str) -> None:
    whole = parse(reply.body) if len(reply.body) <= MAX_PARSED_BYTES else None
    if whole is None or (answer := generation.answer_in(whole)) is None or not (answer.has_text and is_prose(answer)):
        return
    length, added, place = _ending(call, reply, answer.text, 0, notice)
    end_text(whole, answer.text, length, added)
    reply.body = dump(whole | {NOTE_KEY: whole.get(NOTE_KEY, {}) | {"ending": place}})


class _HeldToPlaces(Step):
    """Near its end, a stream is passed on only up to a place where it could stop. A number always waits to be whole."""

    def __init__(self, call: Call, reply: Reply, source: EventStream, notice: str, stream_s: float) -> None:
        attempt, self._notice = source.attempt, notice
        self._first_at = attempt.output.first_token_at or now()
        self._ends_at = self._first_at + stream_s if call.context.until_first_token else call.context.deadline_at
        self._sent, self._held, self._tokens = Transcript(attempt), list[Event](), 0
        self.has_begun = False  # a token has been passed on
        self._own: Answer | None = None
        super().__init__(call, reply, source)

    @property
    def answer(self) -> Answer:
        return self._own or self.source.answer

    def transform(self, events: list[Event]) -> list[Event]:
        self._tokens += len(events)
        is_near = self._tokens_left < _HELD_TOKENS
        is_one_token = len(events) == 1 and events[0].kind is EventKind.TOKENS and not events[0].is_final
        if is_one_token and not (is_near or self._held or self.is_over or _MAY_HAVE_DIGIT.search(events[0].raw)):
            self.has_begun = True
            return self._sent.add(events)
        self.catch_up()
        answer, pings = self.answer, [event for event in events if event.kind is EventKind.PING]
        said = (event for event in events if event.kind is not EventKind.PING)
        self._held += [event._replace(text_end=min(event.text_end, answer.text_length)) for event in said]
        if self.reply.outcome is Outcome.PARTIAL and answer.has_text and is_prose(answer):
            return self._end(answer)
        is_ending = self.is_over or any(event.is_final for event in events)
        return self._release(len(self._held) if is_ending else self._count_to_pass(answer, is_near=is_near)) + pings

    def bypass(self, sink: Sink) -> None:
        def pass_token(chunk: bytes) -> bool:
            self._tokens += 1
            if self._held or self._tokens_left < _HELD_TOKENS or _MAY_HAVE_DIGIT.search(chunk) or not sink(chunk):
                self._tokens -= 1  # `transform` will count it
                return False
            self._sent.add_token(chunk)
            return True

        self.source.bypass(pass_token)

    def _count_to_pass(self, answer: Answer, *, is_near: bool) -> int:
        is_due = self.call.context.until_first_token and not self.has_begun
        if is_due or answer.has_tool_call or not answer.has_text or (is_near and not is_prose(answer)):
            return len(self._held)
        if not is_near:
            return self._count_within(answer.text_length - len(answer.tail) + endings.before_open_number(answer.tail))
        start = answer_start(text := answer.text)
        length = endings.releasable(text[start:])
        return self._count_within(start + length) if length or self.has_begun else 0  # held reasoning waits too

    @property
    def _tokens_left(self) -> float:
        attempt, left_s = self.attempt, self._ends_at - now()
        if self._tokens > _MIN_FOR_PACE and (took_s := now() - self._first_at) > 0:
            in_time = left_s * self._tokens / took_s
        else:
            per_token_s = attempt.pace.load_curve.s_per_token(now(), attempt.replica.load)
            in_time = left_s / per_token_s if per_token_s else math.inf
        return min(in_time, math.inf if attempt.cap is None else attempt.cap - self._tokens)

    def _count_within(self, length: int) -> int:
        """How many held events can pass with so much text. Those that close the text wait, since it may yet change."""
        passing = (
            count
            for count, event in enumerate(self._held, 1)
            if event.text_end <= length
            and not event.is_final
            and (event.kind is EventKind.TOKENS or not event.text_end)
        )
        return max(passing, default=0)

    def _release(self, count: int) -> list[Event]:
        passed, self._held = self._held[:count], self._held[count:]
        self.has_begun |= any(event.kind is EventKind.TOKENS for event in passed)
        return self._sent.add(passed)

    def _end(self, answer: Answer) -> list[Event]:
        """Replaces what is held, the ending among it, with the rest of the readable text and a new ending."""
        self._held = [event for event in self._held if not event.is_final]
        length, added, place = _ending(self.call, self.reply, answer.text, self._sent.read().text_length, self._notice)
        passed = self._release(self._count_within(length))
        own = self._own = self._sent.read()
        own.head, own.note, self._held = own.head or answer.head, answer.note | {"ending": place}, []
        rest = own.say(answer.text[own.text_length : length] + added)
        ending = own.end(answer.usage(self.attempt.output.tokens or 0))
        return [*passed, Event(rest + ending, is_final=True)]

    def stop(self, outcome: Outcome) -> None:
        self.source.stop(outcome)
        self.ready += [*self._release(len(self._held)), *self.source.take()]
        self.is_over = True

    @property
    def has_said_all(self) -> bool:
        return not self._held and super().has_said_all
