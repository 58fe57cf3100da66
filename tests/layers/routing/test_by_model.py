"""Replicas of one upstream that serve different models."""

import asyncio
import contextlib
import json

import pytest

from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.traffic import THREE, host, hosts
from tests.support.upstreams import answers, breaks, hangs, unreachable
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
async def watching(servers, **stage):
    rig = Rig(one_stage("openai", 2000, **{"upstream": THREE} | stage), servers)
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


async def test_a_new_adapter_is_found_and_a_replica_that_is_down_keeps_its_list():
    async with watching(servers := Servers(LISTS)) as rig:
        servers.lists |= {"b": ["big", "new"], "c": unreachable}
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
    async with watching(Servers(LISTS, c=answers(status=500))) as rig:
        for _ in range(40):
            down = await rig.call(GENERATE, story(6, model="little"))
        assert (down.json["error"]["code"], rig.metric("breaker_open")) == ("breaker_failing", 1)
        assert (await rig.call(GENERATE, story(6, model="big"))).status == 200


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
        ("POST", "/v1/embeddings", {"input": "a" * 2_000_000, "model": "little"}, {}),
        ("POST", "/v1/audio/transcriptions", *form(10)),
        ("POST", "/v1/audio/transcriptions", *form(2_000_000)),
    ],
    ids=["path", "side call", "large", "form", "large form"],
)
async def test_the_model_is_found_wherever_a_request_names_it(method, route, body, headers):
    async with watching(Servers(LISTS)) as rig:
        rig.seen.clear()
        await asyncio.gather(*(rig.call("/p/s" + route, body, method=method, headers=headers) for _ in range(3)))
        assert [host(seen) for seen in rig.seen] == ["c"] * 3
