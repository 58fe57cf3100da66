"""With `until: first_token`, only the wait for the first token is the run's time."""

import asyncio
import json

import httpx
import pytest
from pytest import approx

from gateway.analysis.calls import logged
from gateway.analysis.runs import assemble
from gateway.client import attach, budget, headers, remaining_ms
from gateway.runs import table as runs
from gateway.runs.pauses import covered
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.traffic import by_host
from tests.support.upstreams import CHAT, STREAM, Llm, answers, chunk, streams
from tests.support.virtual_time import pause

SAFETY = "/p/safety/x"


def streaming(words=300, application=None, **pipeline):
    """The first token takes 100 ms, and the others 10 ms each."""
    plan = one_stage("openai", 500, until="first_token", pipeline={"budget_ms": 1000, **pipeline})
    plan["pipelines"]["p"]["stages"].append({"name": "safety", "upstream": "guard", "budget_ms": 300})
    plan["upstreams"] |= {name: {"kind": "http", "urls": f"http://{name}"} for name in ("guard", "app")}
    return Rig(plan, by_host(u=Llm(ttft=100, length=words + 1), guard=answers(after=50), app=application))


@pytest.fixture
def virtual_client(monkeypatch):
    class Time:
        @staticmethod
        def monotonic():
            return asyncio.get_running_loop().time()

        perf_counter = monotonic

    for module in ("gateway.client.current", "gateway.client.hooks", "httpx._client"):
        monkeypatch.setattr(f"{module}.time", Time)


def lower(stamped):
    return {name.lower(): value for name, value in stamped.items()}


def test_spans_that_overlap_count_once():
    assert covered([(4, 6), (0, 2), (1, 3), (5, float("inf"))], 1, 8) == 6


@pytest.mark.parametrize("words", [300, 9000])
@pytest.mark.parametrize("link", ["x-budget-id", "x-trace", "made up"])
async def test_the_stage_after_a_long_stream_has_its_time(link, words, virtual_dates):
    rig = streaming(words, correlate="x-trace")
    answer = await rig.call(GENERATE, STREAM, headers={} if link == "made up" else {link: "r"})
    if link == "made up" and words > 6000:  # its id is older than any that is remembered, so it starts anew
        assert (await rig.call(SAFETY, run=answer.header("x-budget-id"))).status == 200
        return
    await pause(20)
    linked = {"x-budget-id": answer.header("x-budget-id")} if link == "made up" else {link: "r"}
    assert (await rig.call(SAFETY, headers=linked)).status == 200 and rig.last_line["remaining_in_ms"] == approx(880)
    await pause(5000)
    (run,), (rebuilt,) = rig.log.of("run"), assemble(map(logged, rig.log.of("call")))
    assert (run["on_time"], run["elapsed_ms"], run["application_ms"]) == (True, approx(170), approx(20))
    assert rebuilt.is_answered_on_time and rebuilt.elapsed_ms == approx(170, abs=0.01)


async def test_beside_a_stream_only_a_stages_first_call_is_charged_and_after_it_the_clock_runs_again(virtual_dates):
    rig = streaming()
    answer = asyncio.create_task(rig.call(GENERATE, STREAM, run="r"))
    for _ in range(25):
        await pause(10 if rig.log.raw else 1000)
        await rig.call(SAFETY, run="r")
    assert [line["remaining_in_ms"] for line in rig.log.of("call")] == approx([900] + [850] * 24)
    await answer
    await pause(850)
    assert (await rig.call(SAFETY, run="r")).status == 504
    assert len(list(assemble(map(logged, rig.log.of("call"))))) == 1


async def test_a_made_up_ids_stream_is_remembered_among_many_other_calls(monkeypatch):
    monkeypatch.setattr(runs, "_MAX_UNLINKED", 1)
    rig = streaming()
    answer = await rig.call(GENERATE, STREAM)
    await rig.call(SAFETY)
    assert (await rig.call(SAFETY, run=answer.header("x-budget-id"))).status == 200


@pytest.mark.parametrize(("thinks_ms", "status", "elapsed_ms"), [(10, 200, 160), (5000, 504, 996)])
async def test_an_application_may_hold_a_stream_back_until_it_is_checked(thinks_ms, status, elapsed_ms, virtual_dates):
    async def application(seen):
        for path, body in ((GENERATE, STREAM), (SAFETY, {})):
            await rig.call(path, body, headers={"baggage": seen.header("baggage")})
        await answers(after=thinks_ms)(seen)

    rig = streaming(application=application, entry="app")
    assert (await rig.call("/p/entry/x")).status == status
    await pause(10)
    (run,), (rebuilt,) = rig.log.of("run"), assemble(map(logged, rig.log.of("call")))
    assert [run["elapsed_ms"], rebuilt.elapsed_ms, run["application_ms"] + 150] == approx([elapsed_ms] * 3, abs=1)


async def test_a_caller_that_does_not_stream_is_charged_for_all_of_its_wait():
    rig = streaming()
    await rig.call(GENERATE, CHAT, run="r")
    assert (await rig.call(SAFETY, run="r")).status == 504


async def test_the_entry_routes_deadline_moves_too(virtual_dates):
    async def application(seen):
        await streams(chunk({"content": "One moment."}))(seen)
        for path, body in ((GENERATE, STREAM), (SAFETY, {})):
            seen.event({"status": (await rig.call(path, body, headers={"baggage": seen.header("baggage")})).status})

    rig = streaming(application=application, entry="app")
    assert (await rig.call("/p/entry/x")).events[1:] == [{"status": 200}] * 2


async def test_the_clients_headers_get_the_streams_time_back_but_a_later_budget_gets_none(virtual_client):
    rig = streaming()
    with budget(800):
        await rig.call(GENERATE, STREAM, headers=lower(headers()))
        await rig.call(SAFETY, headers=lower(headers()))
        assert (rig.last_line["status"], rig.last_line["remaining_in_ms"]) == (200, approx(700))
        run = headers()["X-Budget-Id"]
    await rig.call(SAFETY, run=run, left=200, headers={"x-budget-age-ms": 0})
    assert rig.last_line["remaining_in_ms"] == approx(200)


async def test_an_attached_clients_own_clock_stands_still(virtual_client):
    class Words(httpx.AsyncByteStream):
        async def __aiter__(self):
            await pause(3000)
            yield json.dumps(chunk({})).encode()

    async def gateway(request):
        await pause(100)
        return httpx.Response(200, headers={"x-budget-until": "first_token"}, stream=Words())

    async with attach(httpx.AsyncClient(transport=httpx.MockTransport(gateway))) as client:
        with budget(1000):
            with budget(500):
                await client.post("http://gateway/p/s")
                await pause(50)
                assert remaining_ms() == approx(350)
            assert (remaining_ms(), headers()["X-Budget-Age-Ms"]) == (approx(850), "50.0")
