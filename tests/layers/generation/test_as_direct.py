"""However a server alters its stream, a caller with enough time gets what it would have got directly."""

import asyncio
import copy
import gzip
import json

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.equality import differences
from tests.support.rig import Rig, one_stage
from tests.support.upstreams import RECORDINGS, answers, recording, streams, twin
from tests.support.virtual_time import VirtualLoop

DONE = "[DONE]"
# Where each API's events have their next piece of text.
TEXT_PATHS = [
    *(("choices", 0, "delta", "content"), ("choices", 0, "text")),
    *(("delta", "text"), ("delta",), ("message", "content"), ("response",)),
]
# What servers leave out of their streams, although their unstreamed answers have it.
OMITTED = [
    *("id", "object", "created", "model", "role", "usage", "index", "finish_reason", "stop_reason"),
    *("output", "status", "item_id", "output_index", "sequence_number", "type", "done_reason", "eval_count"),
]


def text_place(event):
    for *parents, key in TEXT_PATHS:
        try:
            holder = event
            for step in parents:
                holder = holder[step]
            if isinstance(holder[key], str) and holder[key]:
                return holder, key
        except (KeyError, IndexError, TypeError):
            continue
    return None


def is_only_text(event):
    return text_place(event) is not None and not any(c.get("finish_reason") for c in event.get("choices", ()))


def split(events, rng):
    for event in events:
        if is_only_text(event) and rng.random() < 0.5:
            first, (holder, key) = copy.deepcopy(event), text_place(event)
            text_place(first)[0][key], holder[key] = holder[key][:1], holder[key][1:]
            yield first
        yield event


def merge(events, rng):
    def choice_of(event):
        return [each.get("index") for each in event.get("choices", ())]

    for event, following in zip(events, [*events[1:], DONE], strict=True):
        are_alike = is_only_text(event) and is_only_text(following) and choice_of(event) == choice_of(following)
        if are_alike and rng.random() < 0.5:
            (holder, key), (later, _) = text_place(event), text_place(following)
            later[key] = holder[key] + later[key]
        else:
            yield event


def add_notes(events, rng):
    blank = {"id": "", "object": "", "created": 0, "model": "", "usage": rng.choice([None, {}])}
    for event in events:
        if event != DONE and "choices" in event and rng.random() < 0.4:
            yield blank | {"choices": rng.choice([[], [{"index": 0, "finish_reason": None, "logprobs": None}]])}
        elif event != DONE and "type" in event and rng.random() < 0.4:
            yield {"type": rng.choice(["ping", "keepalive"])}
        yield event


def omit_a_field(events, rng):
    def without(value):
        if isinstance(value, dict):
            return {key: without(each) for key, each in value.items() if key != omitted}
        return [without(each) for each in value] if isinstance(value, list) else value

    omitted, start = rng.choice(OMITTED), rng.choice([0, 1, len(events) - 1, len(events) - 2])
    return [*events[:start], *map(without, events[start:])]


def omit_the_closing_event(events, rng):
    return [event for event in events if event != DONE and event.get("type") != "message_stop"]


def repeat_what_is_not_text(events, rng):
    for event in events:
        yield event
        is_last = event == DONE or event.get("done") or event.get("type") in ("message_stop", "response.completed")
        if not (is_last or text_place(event) or "tool_calls" in str(event)) and rng.random() < 0.5:
            yield copy.deepcopy(event)


def repeat_the_role_and_a_finish_reason(events, rng):
    reason = rng.choice(["stop", "length", ""])
    for choice in (choice for event in events if event != DONE for choice in event.get("choices", ())):
        choice["finish_reason"] = choice.get("finish_reason") or reason
        choice.get("delta", {})["role"] = "assistant"
    return events


CHANGES = [
    split,
    merge,
    add_notes,
    omit_a_field,
    omit_the_closing_event,
    repeat_what_is_not_text,
    repeat_the_role_and_a_finish_reason,
]


def on_the_wire(events, rng, *, as_lines):
    """Relabelled, and in pieces of any size."""
    texts = [event if event == DONE else json.dumps(event, ensure_ascii=rng.random() < 0.5) for event in events]
    line_end, start = (
        rng.choice(["\n", "\r\n"]),
        rng.choice(["data: ", "data:", "event: message\ndata: ", ": hi\ndata: "]),
    )
    framed = (f"{text}\n" if as_lines else f"{start}{text}\n\n" for text in texts)
    raw, size = "".join(framed).replace("\n", line_end).encode(), rng.choice([23, 300, 1 << 20])
    usual = "application/x-ndjson" if as_lines else "text/event-stream"
    headers = {"content_type": rng.choice([usual, usual, "application/json", "text/plain; charset=utf-8"])}
    if rng.random() < 0.1:
        raw, headers["content_encoding"] = gzip.compress(raw, mtime=0), "gzip"
    return [raw[at : at + size] for at in range(0, len(raw), size)], headers


def events_in(raw):
    lines = (line.removeprefix(b"data:").strip() for line in raw.splitlines() if line.startswith((b"data:", b"{")))
    return [DONE if line == DONE.encode() else json.loads(line) for line in lines]


def through_the_gateway(path, body, handler):
    async def twice():
        rig = Rig(one_stage("openai", 600_000), handler)
        return [await rig.call("/p/s" + path, body) for _ in range(2)]  # the second with what the first has taught

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(twice())


@settings(max_examples=400)
@given(st.sampled_from(RECORDINGS), st.lists(st.sampled_from(CHANGES), max_size=3), st.randoms(use_true_random=True))
def test_a_caller_with_enough_time_gets_what_it_would_have_got_directly(recorded, changes, rng):
    path, body, whole, raw_events = recording(*recorded)
    events = events_in(b"".join(raw_events))
    for change in changes:
        events = list(change(events, rng))
    pieces, headers = on_the_wire(events, rng, as_lines=path.startswith("/api/"))
    handler = twin(streams(*pieces, gap=rng.choice([1, 300]) / len(pieces) * len(events), **headers), answers(whole))

    for got in through_the_gateway(path, body, handler):
        assert (got.status, got.outcome, differences(whole, got.json)) == (200, "ok", [])
    for got in through_the_gateway(path, body | {"stream": True}, handler):
        raw = gzip.decompress(got.body) if got.header("content-encoding") else got.body
        assert got.whole and events_in(raw) == events
