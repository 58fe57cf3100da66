"""Replicas of one upstream that serve different models."""

import asyncio
import contextlib
import json

import pytest

from gateway.core import now
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.traffic import THREE, host, hosts, poisson, with_spare
from tests.support.upstreams import STREAM, Llm, answers, breaks, hangs, unreachable
from tests.support.virtual_time import pause
from tests.support.writer import Writer, story, text_of

LISTS = {"a": ["big", "sql-adapter"], "b": ["big"], "c": ["Little:latest"]}


class Servers:
    """Like llama-server, each answers to any model's name."""

    def __init__(self, lists, **handlers):
        self.lists, self.handlers = dict(lists), handlers

    async def __call__(self, seen):
        listed, route = self.lists[host(seen)], seen.request.route
        if route in ("/v1/models", "/api/tags") and callable(listed):
            return await listed(seen)
        if route == "/v1/models":
            return seen.send({"object": "list", "data": [{"id": each} for each in listed]})
        if route == "/api/tags":
            return seen.send({"models": [{"name": each} for each in listed]})
        is_chat = route.endswith("completions")
        return await (self.handlers.get(host(seen), Writer()) if is_chat else answers())(seen)


@contextlib.asynccontextmanager
async def watching(servers, plan=None, **stage):
    rig = Rig(plan or one_stage("openai", 2000, **{"upstream": THREE} | stage), servers)
    task = asyncio.create_task(rig.stacks.upstreams.watch_replicas())
    await pause(100)
    yield rig
    task.cancel()


async def reached(rig, model, count=9, **more):
    rig.seen.clear()
    await asyncio.gather(*(rig.call(GENERATE, story(6, model=model, **more)) for _ in range(count)))
    return set(hosts(rig.seen))


@pytest.mark.parametrize("keys", [{}, {"mode": "observe"}, {"upstream": THREE | {"health": False}}])
@pytest.mark.parametrize(
    ("model", "expected"),
    [("big", "ab"), ("sql-adapter", "a"), ("little", "c"), ("little:latest", "c"), ("other", "abc"), (None, "abc")],
)
async def test_a_call_goes_only_to_replicas_that_list_its_model(model, expected, keys):
    async with watching(Servers(LISTS), **keys) as rig:
        assert await reached(rig, model) == set(expected)


async def test_the_plans_model_counts_and_not_the_callers():
    async with watching(Servers(LISTS), model="little") as rig:
        assert await reached(rig, "big") == {"c"}


@pytest.mark.parametrize(
    "unread",
    [answers(status=401), answers(b"<p>"), answers({"data": []}), answers({"data": [1, {"id": 2}]}), hangs, breaks],
)
async def test_a_replica_whose_list_cannot_be_read_still_gets_any_model(unread):
    async with watching(Servers(LISTS | {"b": unread})) as rig:
        assert (await reached(rig, "big"), await reached(rig, "little")) == ({"a", "b"}, {"b", "c"})


@pytest.mark.parametrize("unread", [unreachable, answers(status=429), answers({"data": []}), answers(b"<p>")])
async def test_a_new_adapter_is_found_and_a_failed_reading_keeps_the_last_list(unread):
    async with watching(servers := Servers(LISTS)) as rig:
        servers.lists |= {"b": ["big", "new"], "c": unread}
        await pause(6000)
        assert (await reached(rig, "new"), await reached(rig, "big")) == ({"b"}, {"a", "b"})


@pytest.mark.parametrize(
    ("fault", "keys"),
    [
        (unreachable, {}),
        (answers(status=500), {"retry": {"attempts": 4}}),
        (hangs, {"hedge": {"after_ms": 50, "max_extra": 1}}),
        (Writer(faults=[("break", 3)] * 99), {"finish": {}}),
    ],
)
async def test_failovers_retries_hedges_and_continuations_keep_to_the_model(fault, keys):
    async with watching(Servers(LISTS, a=fault), **keys) as rig:
        for model in ("big", "big", "sql-adapter"):
            got = await rig.call(GENERATE, story(12, model=model))
            assert model != "big" or got.text == text_of(12)
        assert set(hosts(rig.seen)) == {"a", "b"}


async def test_one_models_outage_opens_no_breaker_for_another():
    async with watching(servers := Servers(LISTS, c=answers(status=500))) as rig:
        for _ in range(40):
            down = await rig.call(GENERATE, story(6, model="little"))
        assert (down.json["error"]["code"], rig.metric("breaker_open")) == ("breaker_failing", 1)
        assert (await rig.call(GENERATE, story(6, model="big"))).status == 200
        servers.lists["b"] = ["big", "little"]  # no call can reach the breaker of c alone now
        await pause(6000)
        assert rig.metric("breaker_open") == 0


async def test_a_slow_models_times_shed_no_call_for_a_fast_one():
    slow, plan = Llm(ttft=900, length=2), one_stage("openai", 2000, upstream=THREE | {"max_concurrency": 8})
    plan["pipelines"]["p"]["tenant"] = "x-team"
    async with watching(Servers(LISTS, a=slow, b=slow, c=Llm(ttft=10, length=2)), plan) as rig:

        def calls(model, rate, budget_ms):
            headers = {"x-team": model, "x-remaining-budget-ms": str(budget_ms)}
            return poisson(rate, 30, lambda _: rig.call(GENERATE, STREAM | {"model": model}, headers=headers))

        _, quick = await asyncio.gather(calls("big", 40, 2000), calls("little", 2, 800))
        assert sum(got.outcome == "ok" for got in quick) >= 0.9 * len(quick)  # a few find no slot in their time


async def test_a_follow_up_is_not_sent_to_another_model_that_has_its_response():
    async with watching(Servers(LISTS)) as rig:
        rig.seen.clear()
        for _ in range(3):
            await rig.call("/p/s/v1/responses", {"model": "little", "input": "a", "previous_response_id": "resp_1"})
        assert [host(seen) for seen in rig.seen] == ["c"] * 3


async def test_a_replica_is_warmed_with_only_its_own_models():
    warm_up = [{"path": "/v1/chat/completions", "json": story(6, model=model)} for model in ("big", "little")]
    async with watching(Servers(LISTS), upstream=THREE | {"warm_up": warm_up}) as rig:
        await pause(5000)
        warmed = sorted((host(seen), seen.json["model"]) for seen in rig.seen if seen.request.method == "POST")
        assert warmed == [("a", "big"), ("b", "big"), ("c", "little")]


@pytest.mark.parametrize(("listed", "waited_s"), [(answers({"data": [{"id": "x"}]}, after=200), 0.2), (hangs, 1)])
async def test_the_start_waits_briefly_for_the_first_lists(listed, waited_s):
    upstreams = Rig(one_stage("openai", 2000, upstream=THREE), Servers(LISTS | {"b": listed})).stacks.upstreams
    task, began_at = asyncio.create_task(upstreams.watch_replicas()), now()
    await upstreams.first_readings()
    task.cancel()
    assert now() - began_at == pytest.approx(waited_s) and upstreams.replica_sets["u"].members.models_differ


@pytest.mark.parametrize("keys", [{}, {"mode": "observe"}])
@pytest.mark.parametrize(("route", "key", "name"), [("/v1/models", "data", "id"), ("/api/tags", "models", "name")])
async def test_the_model_list_is_their_union(route, key, name, keys):
    async with watching(servers := Servers(LISTS), **keys) as rig:
        got = await rig.call("/p/s" + route, method="GET")
        assert [each[name] for each in got.json[key]] == ["big", "sql-adapter", "Little:latest"]
        servers.lists["a"] = hangs
        got = await rig.call("/p/s" + route, method="GET")
        assert [each[name] for each in got.json[key]] == ["big", "Little:latest"] and got.took <= 2001


async def test_where_they_agree_one_replicas_list_passes_as_it_is():
    async with watching(Servers(dict.fromkeys("abc", ("big",)))) as rig:
        rig.seen.clear()
        got = await rig.call("/p/s/v1/models", method="GET")
        assert len(rig.seen) == 1 and got.body == json.dumps({"object": "list", "data": [{"id": "big"}]}).encode()


def form(size):
    head = b'--x\r\nContent-Disposition: form-data; name="model"\r\n\r\nlittle\r\n--x\r\n\r\n'
    return head + bytes(size), {"content-type": "multipart/form-data; boundary=x"}


@pytest.mark.parametrize(
    ("method", "route", "body", "headers"),
    [
        ("GET", "/v1/models/little", b"", {}),
        ("POST", "/tokenize", {"model": "little"}, {}),
        ("POST", "/api/show", {"name": "little"}, {}),
        ("POST", "/v1/embeddings", {"input": "a" * 2_000_000, "model": "little"}, {}),
        ("POST", "/v1/audio/transcriptions", *form(10)),
        ("POST", "/v1/audio/transcriptions", *form(2_000_000)),
    ],
    ids=["path", "side call", "name", "large", "form", "large form"],
)
async def test_the_model_is_found_wherever_a_request_names_it(method, route, body, headers):
    async with watching(Servers(LISTS)) as rig:
        rig.seen.clear()
        await asyncio.gather(*(rig.call("/p/s" + route, body, method=method, headers=headers) for _ in range(3)))
        assert [host(seen) for seen in rig.seen] == ["c"] * 3


async def test_a_large_form_finds_its_model_on_a_fallback_upstream():
    plan = with_spare(one_stage("openai", 2000, fallback=[{"upstream": "spare"}]))
    plan["upstreams"]["spare"] |= THREE
    servers, (body, headers) = Servers(LISTS), form(2_000_000)
    async with watching(lambda seen: (unreachable if host(seen) == "u" else servers)(seen), plan) as rig:
        await asyncio.gather(*(rig.call("/p/s/v1/audio/transcriptions", body, headers=headers) for _ in range(3)))
        assert {host(seen) for seen in rig.seen if seen.request.method == "POST"} - {"u"} == {"c"}
