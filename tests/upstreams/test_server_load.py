"""The servers' own gauges, in balancing, automatic limits and the forecast."""

import asyncio
import contextlib
from pathlib import Path

import pytest

from gateway.protocols.openai.gauges import gauges_in
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.traffic import TWO, by_host, hosts, poisson, with_spare
from tests.support.upstreams import STREAM, Llm, answers, hangs
from tests.support.virtual_time import pause


def vllm(waiting, running, kv_cache=0.5):
    figures = {"num_requests_waiting": waiting, "num_requests_running": running, "kv_cache_usage_perc": kv_cache}
    return "".join(
        f'vllm:{name}{{engine="0",model_name="a b}}"}} {value}\n' for name, value in figures.items()
    ).encode()


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ((Path(__file__).parents[1] / "real/recorded/vllm.metrics").read_bytes(), (0, 0, 0)),
        (b'vllm:num_requests_waiting_by_reason{reason="capacity"} 9\n' + vllm(1, 2), (1, 2, 0.5)),
        (vllm(1, 2, 0.9) + vllm(3, "4e0", 0.2), (4, 6, 0.2)),
        (b"llamacpp:requests_processing 4\r\nllamacpp:requests_deferred 2", (2, 4, 0)),
        (
            b'sglang:num_running_reqs{tp_rank="0"} 7.0\nsglang:num_queue_reqs{} 1.0\nsglang:token_usage 0.25',
            (1, 7, 0.25),
        ),
        *((vllm(*figures), None) for figures in [("NaN", 1), (-1, 1), (1, "+Inf"), (1e9, 1), (1, 1, 85), ("x", 1)]),
        (vllm("1 " + "9" * 400, 1), None),
        *((page, None) for page in (b"", b"<html>", b"vllm:num_requests_waiting 3", b"vllm:num_requests_waiting{\xff")),
    ],
    ids=lambda each: str(each)[:30],
)
def test_gauges_are_read_and_nonsense_is_not(page, expected):
    gauges = gauges_in(page)
    assert (gauges and gauges[:3]) == expected


class Server:
    """It runs four answers at once, each for 330 ms, and queues the rest."""

    def __init__(self, has_gauges=True):
        self._free, self._llm, self.waiting, self.running = asyncio.Semaphore(4), Llm(length=31), 0, 0
        self.metrics = (
            (lambda seen: answers(vllm(self.waiting, self.running))(seen)) if has_gauges else answers(status=404)
        )

    @contextlib.asynccontextmanager
    async def slot(self):
        self.waiting += 1
        try:
            await self._free.acquire()
        finally:
            self.waiting -= 1
        self.running += 1
        try:
            yield
        finally:
            self.running -= 1
            self._free.release()

    async def __call__(self, seen):
        if seen.request.method == "GET":
            return await (self.metrics if seen.request.route == "/metrics" else answers())(seen)
        async with self.slot():
            return await self._llm(seen)

    async def fill(self, callers):
        async def call_for_ever():
            while True:
                async with self.slot():
                    await pause(330)

        await asyncio.gather(*(call_for_ever() for _ in range(callers)))


@contextlib.asynccontextmanager
async def running(plan, handler, *others):
    rig = Rig(plan, handler)
    tasks = [asyncio.create_task(each) for each in (rig.stacks.upstreams.watch_replicas(), *others)]
    await pause(2500)
    yield rig
    for task in tasks:
        task.cancel()


async def first_tokens_ms(rig, rate=4, seconds=60):
    return sorted(got.arrivals[0] for got in await poisson(rate, seconds, lambda _: rig.call(GENERATE, STREAM)))


async def test_a_replica_that_others_have_filled_is_avoided_and_used_again_once_it_is_free():
    full, free = Server(), Server()
    filling = asyncio.create_task(full.fill(16))
    async with running(one_stage("openai", 5000, upstream=TWO), by_host(a=full, b=free)) as rig:
        assert (await first_tokens_ms(rig))[-1] < 400 and set(hosts(rig.seen)) == {"b"}
        filling.cancel()
        await first_tokens_ms(rig)
        assert hosts(rig.seen)["a"] > 60


@pytest.mark.parametrize("metrics", [answers(status=404), answers(vllm("NaN", 1)), hangs])
async def test_gauges_that_stop_making_sense_change_nothing(metrics):
    first, second = Server(), Server()
    first.metrics = answers(vllm(50, 4))
    async with running(one_stage("openai", 5000, upstream=TWO), by_host(a=first, b=second)) as rig:
        await first_tokens_ms(rig, seconds=5)
        first.metrics = metrics
        assert set(hosts(rig.seen)) == {"b"}
        await first_tokens_ms(rig, seconds=30)
        assert hosts(rig.seen)["a"] > 30


@pytest.mark.parametrize(("budget_ms", "keys"), [(1000, {}), (30_000, {"first_token_ms": 1000})])
async def test_a_call_that_would_not_leave_the_servers_queue_in_time_goes_to_its_fallback_at_once(budget_ms, keys):
    own, plan = Server(), with_spare(one_stage("openai", budget_ms, fallback=[{"upstream": "spare"}], **keys))
    async with running(plan, by_host(u=own, spare=Server())) as rig:
        await first_tokens_ms(rig, seconds=10)
        filling = asyncio.create_task(own.fill(60))
        await pause(600)
        got = await rig.call(GENERATE, STREAM)
        filling.cancel()
        assert (got.outcome, got.arrivals[0]) == ("fallback", pytest.approx(30))
        await pause(600)
        assert (await rig.call(GENERATE, STREAM)).outcome == "ok"


async def limit_and_goodput(server, other_callers):
    plan = one_stage("openai", 8000, upstream={"max_concurrency": "auto"})
    async with running(plan, server, server.fill(other_callers)) as rig:
        results = await poisson(20, 90, lambda _: rig.call(GENERATE, STREAM))
        return rig.metric("pool_limit"), sum(got.outcome == "ok" for got in results) / 90


@pytest.mark.parametrize("other_callers", [2, 12])
async def test_an_automatic_limit_stops_growing_at_what_the_server_runs_at_once_and_keeps_its_share(other_callers):
    limit, goodput = await limit_and_goodput(Server(), other_callers)
    blind_limit, _ = await limit_and_goodput(Server(has_gauges=False), other_callers)
    share = 4 / (4 + other_callers)  # of a FIFO server, for as many calls as it runs at once
    assert limit <= 6 < blind_limit and goodput >= 0.95 * share * 4 / 0.33


@pytest.mark.parametrize(
    ("page", "keys", "most"),
    [
        (vllm(0, 0), {}, 121),
        (b"llamacpp:requests_processing 0\nllamacpp:requests_deferred 0\n", {}, 32),
        (b"", {}, 7),
        (vllm(0, 0), {"mode": "observe"}, 0),
        (vllm(0, 0), {"upstream": {"health": {"read_load": False}}}, 0),
        (vllm(0, 0), {"upstream": {"health": False}}, 0),
    ],
)
async def test_how_often_a_server_is_read_in_a_minute(page, keys, most):
    (server := Server()).metrics = answers(page)
    async with running(one_stage("openai", 5000, **keys), server) as rig:
        await first_tokens_ms(rig, 1, 58)
        assert 0.7 * most <= sum(seen.url.endswith("/metrics") for seen in rig.seen) <= most
