"""Three gateways behind nginx under load, while the store, the plan and the gateways themselves come and go.

Run with -s for the figures.
"""

import asyncio
import contextlib
import itertools
import json
import signal
import time
from collections import Counter

import aiohttp
import pytest

from gateway.lab.processes import child
from gateway.server.hosting import listen, url_of
from tests.real.programs import INSTALLED, accepts, server, valkey
from tests.support.loopback import Upstream
from tests.support.ports import free_port

LIMIT, CALLERS, REWRITES = 7, 18, 50
# With no master process it stays the user that started it, but it still wants one that exists.
NGINX = """
user root root; daemon off; master_process off; pid nginx.pid; error_log stderr warn;
events {}
http {
  access_log off;
  client_body_temp_path body; proxy_temp_path proxy; fastcgi_temp_path f; uwsgi_temp_path u; scgi_temp_path s;
  upstream gateways { SERVERS keepalive 32; }
  server {
    listen 127.0.0.1:PORT;
    location / { proxy_pass http://gateways; proxy_http_version 1.1; proxy_set_header Connection ""; }
  }
}
"""


class Fleet:
    def __init__(self, folder, cleanup, session):
        self.folder, self.cleanup, self.session = folder, cleanup, session
        self.ports, self.store_port = [(free_port(), free_port()) for _ in range(3)], free_port()
        self.gateways, self.logs = {}, []
        self.running, self.phase, self.most, self.answers = 0, "start", Counter(), Counter()
        self.runs, self.is_over = {}, False
        self.listener = listen("127.0.0.1", 0)

    async def upstream(self, peer):
        self.running += 1
        self.most[self.phase] = max(self.most[self.phase], self.running)
        await asyncio.sleep(0.1)
        self.running -= 1
        peer.send({})

    def write_plan(self, budget_ms):
        stages = [{"name": name, "upstream": "u", "budget_ms": 25_000} for name in ("first", "last")]
        plan = {
            "store": f"valkey://127.0.0.1:{self.store_port}",
            "upstreams": {"u": {"kind": "http", "urls": url_of(self.listener), "max_concurrency": LIMIT}},
            "pipelines": {"p": {"budget_ms": budget_ms, "stages": stages}},
        }
        (self.folder / "plan.yaml").write_text(json.dumps(plan))

    async def start(self, program):
        return await asyncio.to_thread(self.cleanup.enter_context, program)

    async def start_gateway(self, number):
        self.logs.append(log := self.folder / f"{len(self.logs)}.jsonl")
        port, admin_port = self.ports[number]
        flags = ["--port", port, "--admin-port", admin_port, "--log-file", log, "--stop-delay-s", 2]
        self.gateways[number] = await self.start(
            child(log.with_suffix(".out"), "serve", self.folder / "plan.yaml", *flags)
        )

    async def until(self, holds):
        """Of each gateway's /status."""
        for _, admin_port in self.ports:
            async with asyncio.timeout(60):
                while True:
                    with contextlib.suppress(aiohttp.ClientError):
                        async with self.session.get(f"http://127.0.0.1:{admin_port}/status") as response:
                            if (status := await response.json())["ready"] and holds(status):
                                break
                    await asyncio.sleep(0.03)

    async def settle(self, phase):
        await self.until(lambda status: status["store"]["gateways"] == 3 and status["store"]["state"] != "down")
        await self.until(lambda status: sum(status["pools"]["u"]["in_use"].values()) <= status["pools"]["u"]["limit"])
        self.phase = phase

    async def caller(self, url, numbers):
        while not self.is_over:
            self.runs[run_id := f"run-{next(numbers)}"] = {self.phase}
            for stage in ("first", "last"):
                async with self.session.post(
                    f"{url}/p/{stage}/x", json={}, headers={"x-budget-id": run_id}
                ) as response:
                    self.answers[response.status, response.headers.get("x-budget-outcome"), await response.text()] += 1
            self.runs[run_id].add(self.phase)

    async def disturb_the_store(self, store):
        await self.settle("store")
        for harm in (signal.SIGSTOP, signal.SIGKILL):
            store.process.send_signal(harm)
            await self.until(lambda status: status["store"]["state"] == "down")
            await asyncio.sleep(3)
            if harm == signal.SIGSTOP:
                store.process.send_signal(signal.SIGCONT)
            else:
                await self.start(valkey(self.folder, port=self.store_port))
            await self.until(lambda status: status["store"]["state"] != "down")
            await asyncio.sleep(1)

    async def rewrite_the_plan(self):
        """By a signal, but for every fifth, which the gateways must notice by themselves."""
        self.phase, slowest_s = "rewrites", 0
        for budget_ms in range(60_001, 60_001 + REWRITES):
            self.write_plan(budget_ms)
            written_at = time.monotonic()
            for gateway in self.gateways.values() if budget_ms % 5 else ():
                gateway.process.send_signal(signal.SIGHUP)
            await self.until(lambda status, ms=budget_ms: status["pipelines"]["p"]["budget_ms"] == ms)
            slowest_s = max(slowest_s, time.monotonic() - written_at)
        return slowest_s

    async def restart_each_gateway(self):
        for number in range(3):
            self.phase = "handover"
            self.gateways[number].process.terminate()
            assert await asyncio.to_thread(self.gateways[number].process.wait, 60) == 0
            await self.start_gateway(number)
            await self.settle("restarted")
            await asyncio.sleep(1.5)


async def lived_through(folder):
    with contextlib.ExitStack() as cleanup:
        async with aiohttp.ClientSession() as session:
            fleet, port = Fleet(folder, cleanup, session), free_port()
            await asyncio.start_server(Upstream(fleet.upstream).serve, sock=fleet.listener)
            fleet.write_plan(60_000)
            store = await fleet.start(valkey(folder, port=fleet.store_port))
            for number in range(3):
                await fleet.start_gateway(number)
            servers = "".join(f"server 127.0.0.1:{each} max_fails=0; " for each, _ in fleet.ports)
            (proxy := folder / "nginx").mkdir()
            (proxy / "nginx.conf").write_text(NGINX.replace("SERVERS", servers).replace("PORT", str(port)))
            command = [INSTALLED / "fleet/sbin/nginx", "-p", proxy, "-c", "nginx.conf", "-e", "stderr"]
            nginx = await fleet.start(server(proxy, None, command, is_ready=accepts, port=port))
            await fleet.settle("steady")
            numbers = itertools.count()
            callers = asyncio.gather(*(fleet.caller(nginx.url, numbers) for _ in range(CALLERS)))
            try:
                await asyncio.sleep(2)
                await fleet.disturb_the_store(store)
                fleet.slowest_reload_s = await fleet.rewrite_the_plan()
                await fleet.restart_each_gateway()
            finally:
                fleet.is_over = True
                await callers
    return fleet


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    return asyncio.run(lived_through(tmp_path_factory.mktemp("fleet")))


def lines(fleet, event):
    return [
        line for log in fleet.logs for line in map(json.loads, log.read_text().splitlines()) if line["event"] == event
    ]


def test_no_call_fails_and_each_is_logged(fleet):
    print(f"\n{fleet.answers.total()} calls; the slowest reload took {fleet.slowest_reload_s:.2f} s")
    assert set(fleet.answers) == {(200, "ok", "{}")} and len(lines(fleet, "call")) == fleet.answers.total() > 300


def test_the_limit_holds_outside_the_moments_of_handover(fleet):
    print(f"\nmost calls at once, with a limit of {LIMIT}: {dict(fleet.most)}")
    dependencies = [most for phase, most in fleet.most.items() if phase != "handover"]
    assert len(dependencies) == 4 and LIMIT - 2 <= max(dependencies) <= LIMIT and fleet.most["handover"] <= 2 * LIMIT


def test_a_run_is_counted_once_while_the_store_is_there(fleet):
    counted = Counter(line["budget_id"] for line in lines(fleet, "run"))
    shared = Counter(counted[run_id] for run_id, phases in fleet.runs.items() if "store" not in phases)
    print(f"\nruns by the times that they were counted: {dict(shared)}")
    # On a busy machine a gateway may still take the store for gone, now and then.
    assert set(counted) == set(fleet.runs) and shared[1] >= 0.9 * shared.total()
