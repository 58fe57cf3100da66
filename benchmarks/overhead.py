"""What each proxy adds to a call and to a streamed token. They take turns, so that all meet the same machine."""

import asyncio
import contextlib
import itertools
import time
from typing import NamedTuple

from benchmarks import proxies, tables
from benchmarks.proxies import Proxy
from benchmarks.wire import EMBED, Wire, chat, wires
from gateway.cli.common import run_async
from gateway.telemetry.percentile import percentile

CONNECTIONS = 32
_STREAMS, _TOKENS, _GAP_MS = 20, 100, 20
_RUN_IDS = itertools.count()


class Cost(NamedTuple):
    p50_ms: float
    p99_ms: float
    call_us: float
    calls_a_second: float
    token_us: float


async def _one_by_one(wire: Wire, until: float, request: tuple[str, bytes], calls_a_run: int) -> list[float]:
    times_ms: list[float] = []
    while time.perf_counter() < until:
        link = f"x-budget-id: run-{next(_RUN_IDS)}\r\n" if calls_a_run else ""
        times_ms += [(await wire.post(*request, link)).took_ms for _ in range(calls_a_run or 1)]
    return times_ms


async def busy(
    proxy: Proxy, connections: int, seconds: float, request: tuple[str, bytes] = EMBED, calls_a_run: int = 5
) -> tuple[list[float], float, float]:
    """Each call's time, the CPU microseconds for one, and how many there were a second."""
    async with wires(proxy, connections) as opened:
        await asyncio.gather(*(wire.post(*request) for wire in opened))  # the upstream's connections are made
        began_at, used_s = time.perf_counter(), proxy.cpu_s()
        each = await asyncio.gather(*(_one_by_one(wire, began_at + seconds, request, calls_a_run) for wire in opened))
        times_ms, took_s = list(itertools.chain(*each)), time.perf_counter() - began_at
        return times_ms, (proxy.cpu_s() - used_s) / len(times_ms) * 1e6, len(times_ms) / took_s


async def token_us(proxy: Proxy) -> float:
    """Long answers less short ones, so that the calls' own cost drops out. Each token arrives by itself."""

    async def used_s(tokens: int) -> float:
        async def stream(position: int, wire: Wire) -> None:
            await asyncio.sleep(position * _GAP_MS / _STREAMS / 1000)
            await wire.post(*chat(tokens, _GAP_MS))

        async with wires(proxy, _STREAMS) as opened:
            before_s = proxy.cpu_s()
            await asyncio.gather(*itertools.starmap(stream, enumerate(opened)))
            return proxy.cpu_s() - before_s

    short_s, long_s = await used_s(5), await used_s(5 + _TOKENS)
    return (long_s - short_s) / (_STREAMS * _TOKENS) * 1e6


async def cost_of(proxy: Proxy, seconds: float) -> Cost:
    # Streams first: a proxy may still be reporting the runs of a busy spell after its end.
    per_token_us = await token_us(proxy)
    times_ms, *_ = await busy(proxy, 1, seconds)
    _, call_us, calls_a_second = await busy(proxy, CONNECTIONS, seconds)
    await asyncio.sleep(1.2)
    return Cost(percentile(times_ms, 0.5), percentile(times_ms, 0.99), call_us, calls_a_second, per_token_us)


def run(repeats: int, seconds: float = 3) -> None:
    with contextlib.ExitStack() as cleanup:
        direct = cleanup.enter_context(proxies.instant_upstream())
        starting = (
            proxies.nginx({"": ([direct.url], "")}),
            proxies.vllm_router(direct),
            proxies.floor(direct),
            proxies.gateway(proxies.plan_for(direct, 10_000)),
            proxies.floor(direct, "httpx"),
            proxies.litellm([("m", direct.url, {})]),
        )
        everyone = [direct, *map(cleanup.enter_context, starting)]
        for proxy in everyone:
            run_async(cost_of(proxy, 0.5))  # to warm it up
        rounds = [{proxy.name: run_async(cost_of(proxy, seconds)) for proxy in everyone} for _ in range(repeats)]
        megabytes = {proxy.name: proxy.program.megabytes() for proxy in everyone if proxy.program}
    _show(rounds, megabytes)


def _show(rounds: list[dict[str, Cost]], megabytes: dict[str, float]) -> None:
    def added(name: str, figure: str) -> list[float]:
        return [getattr(each[name], figure) - getattr(each["direct"], figure) for each in rounds]

    def ratios(figure: str, other: str) -> list[float]:
        return [own / its for own, its in zip(added("gateway", figure), added(other, figure), strict=True)]

    def row(name: str) -> list[str]:
        costs = (tables.spread(added(name, figure)) for figure in ("p50_ms", "p99_ms", "call_us", "token_us"))
        rates = tables.spread([each[name].calls_a_second for each in rounds])
        return [name, *costs, rates, tables.number(megabytes[name])]

    direct = (tables.spread([getattr(each["direct"], key) for each in rounds]) for key in ("p50_ms", "calls_a_second"))
    tables.show(
        "Overhead. Direct, a call takes {} ms, and there are {} a second.".format(*direct),
        ["", "added p50, ms", "added p99, ms", "CPU a call, µs", "CPU a token, µs", "calls a second", "MB"],
        map(row, megabytes),
    )
    tables.show_targets(
        tables.against("CPU a call, over the floor's", ratios("call_us", "floor"), 2),
        tables.against("CPU a call, in 25ths of LiteLLM's", [25 * each for each in ratios("call_us", "LiteLLM")], 1),
        tables.against("CPU a token, over the floor's", ratios("token_us", "floor"), 1.5),
        tables.against("Added p50, over the floor's", ratios("p50_ms", "floor"), 1.5),
    )
