import asyncio
import contextlib
import gzip
import json

import pytest

from gateway.core import now
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.traffic import THREE, TWO, by_host, host, hosts, poisson
from tests.support.upstreams import CHAT, TOOLS, Llm, answers, hangs, unreachable
from tests.support.virtual_time import pause

QUICK, FAILS = answers(after=10), answers(status=500)
EMBED = "/p/s/v1/embeddings"


@contextlib.asynccontextmanager
async def looked_after(plan, handler):
    rig = Rig(plan, handler)
    watching = asyncio.create_task(rig.stacks.upstreams.watch_replicas())
    yield rig
    watching.cancel()


def states(rig):
    return [replica_state.state for replica_state in rig.stacks.upstreams.replica_sets["u"].members.states.values()]


async def shares(rig, rate, seconds, path="/p/s/x", body=b""):
    before = len(rig.seen)
    await poisson(rate, seconds, lambda _: rig.call(path, body))
    counts = hosts(rig.seen[before:])
    return {name: counts[name] / counts.total() for name in "abc"}


@pytest.mark.parametrize("rate", [1, 200])
async def test_a_slow_replica_gets_little_and_its_share_back_when_it_recovers(rate):
    rig = Rig(one_stage("http", 1000, upstream=TWO), by_host(a=answers(after=200), b=QUICK))
    assert (await shares(rig, rate, 100 if rate == 1 else 5))["a"] <= 0.1
    rig.upstream.handler = QUICK
    await pause(40_000)
    assert 0.3 <= (await shares(rig, rate, 100 if rate == 1 else 5))["a"] <= 0.7


async def test_a_replica_that_refuses_at_once_does_not_attract_the_calls():
    rig = Rig(one_stage("http", 1000, upstream=TWO, breaker=False), by_host(a=answers(status=503), b=QUICK))
    assert (await shares(rig, 20, 10))["a"] <= 0.05


async def test_a_replica_that_always_loses_to_its_hedge_gets_few_first_tries():
    plan = one_stage("http", 1000, upstream=TWO, idempotent=True, hedge={"after_ms": 100})
    assert (await shares(Rig(plan, by_host(a=answers(after=500), b=QUICK)), 20, 10))["a"] <= 0.02


@pytest.mark.parametrize("body", [CHAT, CHAT | {"tools": TOOLS}])
async def test_generation_is_balanced_by_pace_not_by_the_length_of_answers(body):
    rig = Rig(one_stage("openai", 5000, upstream=TWO), by_host(a=Llm(per_token=30, length=20), b=Llm(length=100)))
    assert (await shares(rig, 3, 60, GENERATE, body))["a"] <= 0.2


async def test_a_long_prefix_returns_to_its_replica_unless_that_is_clearly_busier():
    rig = Rig(one_stage("openai", 5000, upstream=THREE), Llm(length=20))

    def conversation(name, turns):
        messages = [{"role": "system", "content": "rules " * 300}, *[{"role": "user", "content": name * 1500}] * turns]
        return rig.call(GENERATE, {"model": "m", "messages": messages})

    await asyncio.gather(*(conversation(name, 1) for name in "uvwxyzabcdef"))
    homes = {seen.json["messages"][1]["content"][0]: host(seen) for seen in rig.seen}
    assert set(homes.values()) == {"a", "b", "c"}
    for name, home in homes.items():
        await pause(15_000)
        await conversation(name, 2)
        assert host(rig.seen[-1]) == home


async def test_a_replica_that_cannot_be_reached_costs_no_call_even_a_write():
    rig = Rig(one_stage("http", 1000, upstream=TWO), by_host(a=unreachable, b=QUICK))
    got = await rig.call("/p/s/charge")
    assert (got.status, got.header("x-budget-decisions")) == (200, "failover")


@pytest.mark.parametrize(("upstream", "ejected"), [(None, 0), (TWO, 1), (THREE, 1)])
async def test_at_most_half_are_ejected_and_never_the_last(upstream, ejected):
    rig = Rig(one_stage("http", 1000, upstream=upstream, breaker=False), FAILS)
    await shares(rig, 20, 3)
    assert states(rig).count("ejected") == ejected == rig.metric("replica_ejections_total")


async def test_overload_replies_do_not_eject():
    rig = Rig(one_stage("http", 1000, upstream=TWO, breaker=False), answers(status=503))
    await shares(rig, 20, 3)
    assert states(rig) == ["ready", "ready"]


async def test_an_ejected_replica_is_let_back_in_and_one_more_failure_ejects_it_again():
    async with looked_after(one_stage("http", 1000, upstream=TWO | {"ramp_s": 0}, breaker=False), FAILS) as rig:
        await shares(rig, 20, 1)
        (out,) = [name for name, state in zip("ab", states(rig), strict=True) if state == "ejected"]
        await pause(7000)
        assert states(rig) == ["ready", "ready"]
        rig.upstream.handler = lambda seen: (FAILS if host(seen) == out else QUICK)(seen)
        sent = hosts(rig.seen)[out]
        while "ejected" not in states(rig):
            await rig.call("/p/s/x")
            await pause(500)
        assert hosts(rig.seen)[out] == sent + 1


@pytest.mark.parametrize(
    ("kind", "upstream", "route"),
    [
        ("openai", {"urls": "http://u/v1"}, "http://u/health"),
        ("triton", {}, "http://u/v2/health/ready"),
        ("qdrant", {}, "http://u/readyz"),
        ("http", {"health": {"path": "ping"}}, "http://u/ping"),
        ("http", {}, None),
        ("openai", {"health": False}, None),
    ],
)
async def test_each_kind_is_checked_on_its_own_route_with_its_credentials(kind, upstream, route):
    async with looked_after(one_stage(kind, 100, upstream=upstream | {"headers": {"Key": "k"}}), QUICK) as rig:
        await pause(12_000)
    expected = [route, *["http://u/v1/models"] * (kind == "openai"), route, route] if route else []
    urls = [seen.url for seen in rig.seen]
    assert [url for url in urls if url != "http://u/metrics"] == expected
    assert ("http://u/metrics" in urls) == (kind == "openai" and route is not None)
    assert all(seen.header("key") == "k" for seen in rig.seen)
    assert rig.log.raw == []


@pytest.mark.parametrize(
    ("handler", "state"), [(answers(status=404), "ready"), (answers(status=400), "down"), (unreachable, "down")]
)
async def test_a_server_with_no_health_route_is_not_taken_for_down(handler, state):
    async with looked_after(one_stage("openai", 100), handler) as rig:
        await pause(2000)
        rig.upstream.handler = QUICK
        assert states(rig) == [state] and (await rig.call(EMBED, {})).status == 200


async def test_a_replica_that_comes_back_is_warmed_up_and_then_ramped():
    upstream = TWO | {"warm_up": {"path": "/v1/warm", "json": {"n": 1}}, "ramp_s": 20}

    async def cold(seen):
        await (answers(after=8000) if seen.url.endswith("/warm") else QUICK)(seen)

    async with looked_after(one_stage("openai", 1000, upstream=upstream), by_host(a=unreachable, b=QUICK)) as rig:
        await pause(2000)
        assert states(rig) == ["down", "ready"] and (await shares(rig, 50, 2, EMBED, {}))["a"] == 0
        rig.upstream.handler = by_host(a=cold, b=QUICK)
        await pause(1500)
        assert states(rig) == ["warming", "ready"] and (await shares(rig, 50, 6, EMBED, {}))["a"] == 0
        await pause(2000)
        early, _, full = [(await shares(rig, 50, seconds, EMBED, {}))["a"] for seconds in (4, 16, 8)]
    assert 0 < early < 0.2 and full > 0.3
    assert [seen.json for seen in rig.seen if seen.url == "http://a/v1/warm"] == [{"n": 1}]


async def test_only_an_idle_replica_is_kept_warm():
    plan = one_stage("openai", 100, upstream={"warm_up": {"path": "/v1/warm", "json": {}}, "keep_warm_s": 60})
    async with looked_after(plan, answers()) as rig:
        began = now()
        await shares(rig, 1, 100, EMBED, {})
        await pause(130_000)
    assert [round(seen.at - began, -1) for seen in rig.seen if seen.url.endswith("/warm")] == [0, 160, 220]


@pytest.mark.parametrize("form", ["plain", "gzip", "large"])
async def test_a_triton_sequence_stays_on_its_replica_however_its_requests_are_sent(form):
    rig = Rig(one_stage("triton", 1000, upstream=THREE), QUICK)
    for sequence in range(1, 9):
        small = {"parameters": {"sequence_id": sequence}}
        raw = json.dumps({"inputs": "x" * (2 << 20 if form == "large" else 1), **small}).encode()
        await rig.call("/p/s/v2/models/m/infer", small)
        headers = {"content-encoding": "gzip"} if form == "gzip" else {}
        await rig.call("/p/s/v2/models/m/infer", gzip.compress(raw) if headers else raw, headers=headers)
        assert rig.seen[-1].url == rig.seen[-2].url and not rig.seen[-1].request.repeatable
    assert len(hosts(rig.seen)) > 1


async def test_a_restarted_replica_is_not_held_back_by_its_old_failures(caplog):
    plan = one_stage("openai", 300, upstream=TWO | {"ramp_s": 1})
    async with looked_after(plan, by_host(a=unreachable, b=QUICK)) as rig:
        await shares(rig, 5, 5, EMBED, {})
        rig.upstream.handler = QUICK
        await pause(3000)
        assert (await shares(rig, 5, 5, EMBED, {}))["a"] > 0.3
    assert "http://a of u is down: /health got no answer" in caplog.text and "http://a of u is ready" in caplog.text


async def test_a_planned_health_path_that_does_not_exist_is_reported_once(caplog):
    async with looked_after(one_stage("http", 100, upstream={"health": {"path": "/helth"}}), answers(status=404)):
        await pause(20_000)
    assert caplog.text.count("/helth got 404") == 1


def checked_by(check, other=QUICK):
    return lambda seen: (check if seen.url.endswith("/health") else other)(seen)


async def test_a_replica_whose_first_check_says_that_it_is_loading_gets_no_call():
    async with looked_after(one_stage("openai", 100, upstream=TWO), by_host(a=answers(status=503), b=QUICK)) as rig:
        await pause(20)
        assert (await shares(rig, 200, 2, EMBED, {}))["a"] == 0


@pytest.mark.parametrize(("health", "state"), [({}, "down"), ({"timeout_s": 4}, "ready")])
async def test_a_slow_check_passes_within_its_timeout(health, state):
    async with looked_after(
        one_stage("openai", 100, upstream={"health": health}), checked_by(answers(after=3000))
    ) as rig:
        await pause(20_000)
        assert states(rig) == [state]


@pytest.mark.parametrize("check", [hangs, FAILS])
async def test_a_replica_is_not_down_while_it_answers_calls(check, caplog):
    async with looked_after(one_stage("openai", 100), QUICK) as rig:
        await pause(100)
        rig.upstream.handler = checked_by(check)
        await shares(rig, 2, 60, EMBED, {})
        assert "is down" not in caplog.text
        await pause(20_000)
        assert states(rig) == ["down"]


async def test_ollama_is_known_by_its_model_list_before_any_call():
    plan = one_stage("openai", 600, tokens={"ms_per_token": 10}, last_call_ms=900)
    async with looked_after(plan, answers({"data": [{"id": "m", "owned_by": "library"}]})) as rig:
        await pause(100)
        await rig.call(GENERATE, CHAT | {"tools": TOOLS, "max_completion_tokens": 5, "stream": True})
    (sent,) = (seen for seen in rig.seen if seen.request.method == "POST")
    assert sent.json == CHAT | {"max_completion_tokens": 5, "max_tokens": 63, "stream": True}


async def test_sglang_is_known_by_its_model_list_before_any_call_although_its_checks_are_slow():
    async with looked_after(
        one_stage("openai", 100, optional=True), checked_by(hangs, answers({"data": [{"owned_by": "sglang"}]}))
    ) as rig:
        await pause(2100)
        got = await rig.call("/p/s/v1/rerank", {"documents": ["a"]}, left=0)
    assert got.json == [{"score": 0, "index": 0, "document": "a"}]
