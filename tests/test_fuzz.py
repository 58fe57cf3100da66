"""Any input to the parsers that this project wrote gives a result or a clear refusal."""

import asyncio
import contextlib
import gzip
import json
import re
import tempfile
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.analysis.calls import logged
from gateway.analysis.reading import BadLog, Tally, read
from gateway.analysis.report import of_pipelines
from gateway.analysis.summary import Summary
from gateway.core.http import baggage
from gateway.plan.loading.load import load
from gateway.plan.problems import PlanError
from tests.support import logs
from tests.support.fuzz import JSON, WORDS, damaged, with_value
from tests.support.rig import GENERATE, Rig, five_stages, one_stage
from tests.support.upstreams import CHAT, answers, hangs, recording, streams
from tests.support.virtual_time import VirtualLoop

PLANS = [path.read_bytes() for path in sorted((Path(__file__).parents[1] / "config").glob("*.yaml"))]
# What the HTTP parser lets through.
HEADER_VALUES = st.lists(WORDS | st.binary(max_size=4), max_size=6).map(
    lambda parts: re.sub(rb"[\x00-\x08\x0a-\x1f\x7f]", b"", b"".join(parts)).strip()
)
BAGGAGE = st.lists(
    st.tuples(st.sampled_from([b"budget.id=", b"budget.deadline=", b"budget.priority=", b"a=", b""]), HEADER_VALUES)
).map(lambda members: b",".join(map(b"".join, members)))
CLAIMS = st.fixed_dictionaries(
    {},
    optional=dict.fromkeys(("x-remaining-budget-ms", "x-budget-id", "x-budget-priority", "traceparent"), HEADER_VALUES)
    | {"baggage": BAGGAGE},
)
TENSOR = {"name": "X", "datatype": "FP32", "shape": [1, 2], "parameters": {"binary_data_size": 8}}


def survived(plan, handler, *requests):
    """The requests go together. Each is a path, a body and headers."""

    async def together():
        rig = Rig(plan, handler)
        got = await asyncio.gather(*(rig.call(path, body, headers=headers) for path, body, headers in requests))
        lines = rig.log.of("call")
        assert len(lines) == len(requests) and rig.in_flight == 0 and all(each.whole for each in got)
        assert all(logged(line).error != "internal_error" for line in lines)
        sent = [field for each in got for field in each.fields] + [f for seen in rig.seen for f in seen.request.headers]
        assert not re.search(rb"[\0\r\n]", b"".join(value for _, value in sent))
        return got, rig

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(together())


@given(CLAIMS, st.sampled_from(["intent", "generation", "entry"]))
def test_budget_headers_never_give_more_time_than_the_plan(headers, stage):
    plan = five_stages(entry="u", correlate="traceparent")
    plan["upstreams"]["u"]["max_concurrency"] = 4
    (got,), rig = survived(plan, answers(), (f"/chat/{stage}/x", b"", headers))
    assert got.status in (200, 400, 504)
    assert all(0 <= seen.told_ms <= {"intent": 160, "generation": 2400, "entry": 3000}[stage] for seen in rig.seen)


@given(BAGGAGE, st.text(min_size=1).filter(lambda text: text == text.strip()))
def test_our_baggage_is_read_back_whatever_the_caller_sent(theirs, run_id):
    headers = baggage.with_own([(b"baggage", theirs)], {baggage.ID: run_id})
    assert baggage.values(headers, baggage.ID) == [run_id] and baggage.values(headers, baggage.DEADLINE) == []


def framed(head, binary, length=None):
    text = json.dumps(head).encode()
    return text + binary, {"inference-header-content-length": len(text) if length is None else length}


TRITON = one_stage(
    "triton", 500, batch={}, cache={}, upstream={"forward": ["priority", "timeout"], "max_concurrency": 1}
)
FRAME_LENGTHS = st.none() | st.integers(-1, 300) | HEADER_VALUES


@given(with_value({"id": "a", "inputs": [TENSOR], "outputs": [{"name": "Y"}]}), st.binary(max_size=12), FRAME_LENGTHS)
def test_a_bad_triton_request_never_harms_those_that_it_could_be_batched_with(head, binary, length):
    good = [framed({"inputs": [TENSOR], "outputs": [{"name": "Y"}]}, b"%08d" % number) for number in range(4)]
    requests = [("/p/s/v2/models/m/infer", *each) for each in (*good[:3], framed(head, binary, length), good[3])]
    got, _ = survived(TRITON, answers(after=2), *requests)
    assert got.pop(3).status in (200, 400) and [each.status for each in got] == [200] * 4


@given(with_value({"outputs": [TENSOR | {"shape": [2, 1]}]}), st.sampled_from([b"", b"x" * 8]), FRAME_LENGTHS)
def test_any_triton_answer_to_a_batch_is_survived(head, binary, length):
    async def handler(seen):
        await asyncio.sleep(0.002)
        body, headers = framed(head, binary, length)
        seen.send(body, **headers)

    requests = [("/p/s/v2/models/m/infer", *framed({"inputs": [TENSOR]}, b"%08d" % number)) for number in range(3)]
    assert [each.status for each in survived(TRITON, handler, *requests)[0]] == [200] * 3


@given(st.sampled_from(["chat", "chat-tool", "responses", "messages"]), st.booleans(), st.data())
def test_any_damage_to_a_stream_is_survived(name, streamed, data):
    path, body, whole, events = recording("vllm", name)
    raw = data.draw(damaged(b"".join(events)))
    pieces = [raw[start : start + 700] for start in range(0, len(raw), 700)]
    stream = streams(*pieces, gap=1, then=data.draw(st.sampled_from([None, hangs])))

    def handler(seen):
        return (stream if seen.json.get("stream") else answers(whole))(seen)

    survived(one_stage("openai", 500), handler, ("/p/s" + path, body | {"stream": streamed}, {}))


@pytest.mark.parametrize("count", [-5, 0, 10**18, 10**400, 1e308])
@pytest.mark.parametrize("streamed", [False, True])
def test_an_absurd_count_of_tokens_is_not_believed(count, streamed):
    choice = {"index": 0, "delta": {"content": "a"}, "message": {"content": "a"}, "finish_reason": "stop"}
    answer = {"choices": [choice], "usage": {"prompt_tokens": count, "completion_tokens": count}}
    handler = streams(answer, "[DONE]") if streamed else answers(answer, after=10)
    (got,), rig = survived(one_stage("openai", 500), handler, (GENERATE, CHAT | {"stream": streamed}, {}))
    assert got.text == "a" and rig.metric("tokens_total") <= 1


def nested(depth):
    return [b"[" * depth + b"]" * depth, b'{"messages":' * depth + b"1" + b"}" * depth, b'{"input":' + b"[" * depth]


ROUTES = [
    *(("openai", f"/v1/{route}") for route in ("chat/completions", "responses", "messages", "embeddings", "rerank")),
    *(("triton", f"/v2/models/m/{verb}") for verb in ("generate", "infer")),
    ("qdrant", "/collections/c/points/query"),
    ("http", "/search"),
]
ODD_BODIES = [
    b"",
    b"null",
    b"1",
    b'"a"',
    b"[]",
    b"NaN",
    b"\xff",
    b'{"model": "\\ud800"}',
    b'{"n": 1%b}' % (b"0" * 5000),
]


@pytest.mark.parametrize(("kind", "route"), ROUTES)
def test_json_of_any_type_or_depth_gets_the_upstreams_answer_or_a_4xx(kind, route):
    upstream = {"urls": None, "shards": [{"urls": "http://a"}, {"urls": "http://b"}], "order": "desc"}
    stage = {"model": "x", "batch": {}, "last_call_ms": 900}
    if kind in ("openai", "triton"):
        upstream = {"urls": ["http://a", "http://b"], "forward": "priority"}
    else:
        stage = {"idempotent": kind == "http"}
    plan = one_stage(kind, 500, cache={}, hedge={}, upstream=upstream, **stage)
    bodies = [*ODD_BODIES, *(body for depth in (200, 254, 256, 900, 1023, 1025, 50_000) for body in nested(depth))]
    got, _ = survived(plan, answers({"said": "no"}, status=422), *(("/p/s" + route, body, {}) for body in bodies))
    assert all(400 <= each.status < 500 for each in got)


@contextlib.contextmanager
def saved(raw):
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "file").write_bytes(raw)
        yield path


def edited(plan):
    return with_value(yaml.safe_load(plan)).map(lambda document: json.dumps(document).encode())


@settings(max_examples=200)
@given(st.sampled_from(PLANS).flatmap(lambda plan: damaged(plan) | edited(plan)))
def test_any_plan_is_served_or_refused_with_its_cause(raw):
    async def outcome(path):
        try:
            return Rig(load(path, {}).plan, hangs).stacks.endpoints
        except PlanError as error:
            return str(error).startswith(str(path))

    with saved(raw) as path, asyncio.Runner(loop_factory=VirtualLoop) as runner:
        assert runner.run(outcome(path))


ATTEMPT = {"upstream": "u", "role": "first", "start_ms": 1, "elapsed_ms": 5}
LINE = logs.call("b", 5, 9, tokens=3, queue_ms=1, first_token_ms=2, total_ms=9, run_age_ms=5, attempts=[ATTEMPT])
LOG = logs.text(logs.runs(5, a=logs.around(50), b=logs.around(100))).encode()


@given(damaged(LOG) | damaged(gzip.compress(LOG, mtime=0)) | (with_value(LINE) | JSON).map(json.dumps).map(str.encode))
def test_a_damaged_log_takes_nothing_from_a_sound_one(raw):
    tally = Tally()
    with saved(LOG) as sound, saved(raw) as other, contextlib.suppress(BadLog):
        summary = Summary(100).read(read([sound, other], tally))
        assert tally.calls >= 10 and json.dumps(of_pipelines(summary, None), allow_nan=False)
