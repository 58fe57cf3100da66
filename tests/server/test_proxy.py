import pytest

from tests.support.rig import GENERATE, Rig, five_stages, one_stage
from tests.support.upstreams import CHAT, STREAM, Llm, answers


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("/", ["Known pipelines: chat"]),
        ("/caht/intent/x", ["Did you mean 'chat'?"]),
        ("/chat/generatoin/x", ["Did you mean 'generation'?", "intent, retrieval, generation, safety, extraction"]),
    ],
)
async def test_an_unknown_address_lists_the_known_ones_and_makes_no_label(path, words):
    rig = Rig(five_stages(), answers())
    got = await rig.call(path)
    assert (got.status, got.outcome) == (404, "rejected") and all(word in got.json["detail"] for word in words)
    assert (rig.metric("unrouted_calls_total"), rig.metric("calls_total"), len(rig.log.of("unrouted"))) == (1, 0, 1)


async def test_a_base_url_with_no_prefix_gets_an_error_that_its_client_can_read():
    rig = Rig(five_stages(), answers())
    assert "chat" in (await rig.call("/v1/chat/completions")).json["error"]["message"]
    assert "chat" in (await rig.call("/v2/models/m/infer")).json["error"]


async def test_the_applications_own_stage_cannot_be_called():
    plan = one_stage("http", 100)
    plan["pipelines"]["p"]["stages"].append({"name": "render", "budget_ms": 1})
    got = await Rig(plan, answers()).call("/p/render/x")
    assert got.status == 404 and "application's own time" in got.json["detail"]


async def test_the_upstreams_budget_headers_give_way_to_ours():
    async def handler(seen):
        await answers(after=40)(seen)
        seen.head.result()[1].extend([(b"x-budget-id", b"theirs"), (b"server-timing", b"db;dur=1")])

    got = await Rig(one_stage("http", 100), handler).call("/p/s/x", run="ours")
    assert [value for name, value in got.fields if name == b"x-budget-id"] == [b"ours"]
    timings = [value for name, value in got.fields if name == b"server-timing"]
    assert timings == [b"db;dur=1", b"queue;dur=0, upstream;dur=40.0, gateway;dur=0.0"]


@pytest.mark.parametrize("body", [CHAT, STREAM])
@pytest.mark.parametrize("leave_after", [1, 30, 45, 298, 299])
async def test_whenever_a_caller_leaves_there_is_one_line_and_nothing_left_running(body, leave_after):
    rig = Rig(one_stage("openai", 300, fallback=["skip"]), Llm())
    await rig.call(GENERATE, body, leave_after=leave_after)
    assert (len(rig.log.of("call")), rig.metric("calls_total"), rig.in_flight) == (1, 1, 0)
    assert rig.seen[0].aborted_at - rig.seen[0].at <= leave_after / 1000 + 1e-6


async def test_a_fault_in_the_gateway_is_a_502_and_a_traceback(caplog, monkeypatch):
    rig = Rig(one_stage("http", 100), answers())
    monkeypatch.setattr(type(rig.upstream), "__call__", lambda *_: 1 / 0)
    got = await rig.call("/p/s/x")
    assert (got.status, got.json["code"], rig.in_flight) == (502, "internal_error", 0)
    assert "ZeroDivisionError" in caplog.text
