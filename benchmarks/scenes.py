"""The troubles that the five-stage pipeline is put through, and the simulated servers that play them.

As a program: a scene's name, a seed, and a port for each server. The last also tells what all of them have been sent.
"""

import asyncio
import sys
from typing import NamedTuple

from fastapi import FastAPI, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.cli.common import run_async
from gateway.lab.engine import Speed
from gateway.lab.llm import llm_app
from gateway.lab.qdrant import qdrant_app
from gateway.lab.randomness import Chance, Latency
from gateway.lab.servers import EXTRACTION, INTENT, SAFETY, simulated_servers
from gateway.lab.triton import triton_app
from gateway.server.hosting import Host, listen

SERVERS = ("intent", "retrieval", "generation", "safety", "extraction", "second_generation", "small_generation")
SEQUENCES = 8  # with more at once on a replica, a usual answer no longer fits its stage
CAPACITY = 9  # runs a second: what the two replicas then write, over the mean answer's 57 tokens
WARM_UP_S, CALM_RATE = 8, 3


class Scene(NamedTuple):
    rate: float
    seconds: float
    burstiness: float = 1
    straggler_share: float = 0
    slow_spell_s: tuple[float, float] = (0, 0)  # from the start of the warm-up
    slowdown: float = 0.12  # of a token, for each further sequence on its replica
    warm_up_s: float = WARM_UP_S


SCENES = {
    "bursts": Scene(5, 48, burstiness=0.1),
    "stragglers": Scene(CALM_RATE, 48, straggler_share=0.05),
    "brownout": Scene(CALM_RATE, 48, slow_spell_s=(WARM_UP_S + 18, WARM_UP_S + 34)),
    "3 times overload": Scene(3 * CAPACITY, 20),
}
ALL_SCENES = SCENES | {
    "storm": Scene(20, 30, straggler_share=0.05, slowdown=0.02),  # on larger GPUs
    "demo": Scene(6, 25, burstiness=0.3, warm_up_s=0),  # as `gateway demo`, whose servers it has
}


def _apps(name: str, seed: int) -> list[FastAPI]:
    if name == "demo":
        return list(simulated_servers(seed).values())
    scene = ALL_SCENES[name]

    def latency(median_ms: float) -> Latency:
        return Latency(median_ms, scene.straggler_share, (300, 2500))

    large = Speed(latency(140), 16, scene.slowdown, scene.slow_spell_s)
    small = Speed(Latency(50, 0, (0, 0)), 6, scene.slowdown)
    chance = {server: Chance(seed, server) for server in SERVERS}
    return [
        triton_app(INTENT, latency(24), chance["intent"]),
        qdrant_app(latency(45), chance["retrieval"]),
        llm_app(large, 48, chance["generation"]),
        triton_app(SAFETY, latency(38), chance["safety"]),
        triton_app(EXTRACTION, latency(50), chance["extraction"]),
        llm_app(large, 48, chance["second_generation"]),
        llm_app(small, 30, chance["small_generation"]),
    ]


async def _serve(scene: str, seed: str, *ports: str) -> None:
    apps, posts = _apps(scene, int(seed)), 0

    def counted(app: ASGIApp) -> ASGIApp:
        async def counting(scope: Scope, receive: Receive, send: Send) -> None:
            nonlocal posts
            posts += scope["method"] == "POST"
            await app(scope, receive, send)

        return counting

    @apps[-1].get("/posts")
    async def count() -> Response:
        return Response(str(posts))

    hosts = [Host(counted(app), listen("127.0.0.1", int(port))) for app, port in zip(apps, ports, strict=True)]
    await asyncio.gather(*(host.run_until_stopped() for host in hosts))


if __name__ == "__main__":
    run_async(_serve(*sys.argv[1:]))
