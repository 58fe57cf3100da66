"""Several gateways in this process, on a real Valkey."""

import asyncio
import contextlib
import json
import signal

import httpx
import pytest
import trustme

from gateway.cli.plans.probe import probe_all
from gateway.plan.schema.plan import Plan
from tests.real.programs import valkey
from tests.support.loopback import running, until
from tests.support.ports import free_port
from tests.support.upstreams import answers, breaks

pytestmark = pytest.mark.sockets

ROOMY = {"timeout_ms": 5000}  # so that a busy machine is not taken for a slow store


@pytest.fixture
def store(tmp_path):
    with valkey(tmp_path) as server:
        server.planned = {"url": f"valkey://127.0.0.1:{server.port}", **ROOMY}
        yield server


def plan(store, stage=None, **pipeline):
    stages = [{"name": name, "upstream": "u", "budget_ms": 30_000, **(stage or {})} for name in ("first", "last")]
    upstreams = {"u": {"kind": "http", "urls": ["http://u"]}}
    return {
        "store": store,
        "upstreams": upstreams,
        "pipelines": {"p": {"budget_ms": 60_000, "stages": stages, **pipeline}},
    }


@contextlib.asynccontextmanager
async def two(contents, handler=None):
    """Both call the first one's upstream."""
    async with (
        running(contents, handler or answers()) as one,
        running(json.loads(one.text_of(contents)), None) as other,
    ):
        yield one, other


async def call(rig, stage, *fields):
    got = await (await rig.connect()).call(f"GET /p/{stage}/x", *fields)
    await asyncio.sleep(0.3)  # for what it tells the store afterwards
    return got


def left_ms(got):
    return int(got.header("x-remaining-budget-ms"))


async def test_a_run_on_two_gateways_has_one_clock_and_is_counted_once_with_all_of_its_calls(store):
    async with two(plan(store.planned)) as (one, other):
        await call(one, "first", "X-Budget-Id: r", "X-Remaining-Budget-Ms: 5000")
        assert 0 < left_ms(await call(other, "last", "X-Budget-Id: r")) <= 4710
        await until(lambda: one.log.of("run"))
    (run,) = one.log.of("run") + other.log.of("run")
    assert [each["stage"] for each in run["stages"]] == ["first", "last"] and run["reached_last_stage"]
    assert 290 <= run["application_ms"] < run["elapsed_ms"]


@pytest.mark.parametrize("is_over", [False, True])
async def test_a_stream_on_one_gateway_stops_the_runs_clock_on_the_other(store, is_over):
    async def handler(peer):
        peer.begin()
        peer.event("first")
        await (may_end.wait() if peer.header("x-long") else asyncio.sleep(0))

    may_end = asyncio.Event()
    async with two(plan(store.planned, {"until": "first_token"}), handler) as (one, other):
        await call(other, "first", "X-Budget-Id: r", "X-Remaining-Budget-Ms: 3000")
        stream = asyncio.create_task(call(one, "first", "X-Budget-Id: r", "X-Long: yes"))
        await asyncio.sleep(3.5)
        if is_over:
            may_end.set()
            await stream
        assert 0 < left_ms(await call(other, "last", "X-Budget-Id: r")) <= 2710
        may_end.set()
        await stream
        await until(lambda: other.log.of("run"))
    assert [(run["on_time"], run["calls"]) for run in one.log.of("run") + other.log.of("run")] == [(True, 3)]


async def test_a_gateway_that_stops_reports_its_runs_with_the_others_calls(store):
    async with two(plan(store.planned)) as (one, other):
        await call(other, "first", "X-Budget-Id: r")
        await call(one, "last", "X-Budget-Id: r")
    assert [run["calls"] for run in other.log.of("run")] == [2] and not one.log.of("run")


async def test_an_answer_that_comes_late_still_leaves_the_run_counted_once(store):
    async with two(plan(store.planned, {"budget_ms": 1000})) as (one, other):
        await call(one, "first", "X-Budget-Id: r")
        store.process.send_signal(signal.SIGSTOP)
        assert (await call(other, "last", "X-Budget-Id: r")).status == 200
        store.process.send_signal(signal.SIGCONT)
        await asyncio.sleep(0.5)
    assert [run["calls"] for run in one.log.of("run")] == [2] and not other.log.of("run")


async def test_a_long_trace_starts_its_next_run_on_whichever_gateway(store):
    async with two(plan(store.planned, correlate="x-session")) as (one, other):
        steps = [(one, "first", 20), (other, "last", 60), (other, "first", 40), (one, "last", 60), (other, "first", 60)]
        results = [await call(rig, stage, "X-Session: s", f"X-Remaining-Budget-Ms: {s}000") for rig, stage, s in steps]
    assert [left_ms(got) // 20_000 for got in results] == [0, 0, 1, 1, 2]
    assert sorted(run["calls"] for rig in (one, other) for run in rig.log.of("run")) == [1, 2, 2]


async def test_an_entry_run_lists_the_calls_that_went_to_another_gateway(store):
    async def upstream(peer):
        if peer.header("x-budget-entry"):
            await call(other, "last", f"Baggage: {peer.header('baggage')}")
        peer.send({})

    async with two(plan(store.planned, entry="u"), upstream) as (one, other):
        await call(one, "entry")
        await until(lambda: one.log.of("run"))
    assert [run["calls"] for run in one.log.of("run")] == [1] and not other.log.of("run")


async def test_behind_the_entry_a_loop_on_another_gateway_stays_in_its_run(store):
    async def upstream(peer):
        for stage in ("first", "last", "first") if peer.header("x-budget-entry") else ():
            got = await call(other, stage, f"X-Session: {peer.header('x-session')}")
            results.append(left_ms(got))
        peer.send({})

    results = []
    async with two(plan(store.planned, entry="u", correlate="x-session"), upstream) as (one, other):
        await call(one, "entry", "X-Session: s")
    assert results == sorted(results, reverse=True) and [run["calls"] for run in one.log.of("run")] == [3]


async def test_an_edit_to_the_store_keeps_the_share_of_a_limit_and_the_runs_under_way(store):
    contents = plan(store.planned)
    contents["upstreams"]["u"]["max_concurrency"] = 8
    async with two(contents) as (one, other):
        await until(lambda: one.gateway._proxy.stacks.limiters.by_name["u"].limit.value == 4)
        await call(one, "first", "X-Budget-Id: r")
        contents["store"] = {"url": store.planned["url"].replace("valkey", "redis"), "timeout_ms": 4000}
        one.gateway.follow(Plan.model_validate_json(one.text_of(contents)))
        assert one.gateway._proxy.stacks.limiters.by_name["u"].limit.value == 4
        await call(other, "last", "X-Budget-Id: r")
    assert [run["calls"] for run in one.log.of("run")] == [2]


@pytest.mark.parametrize("stage", [{"cache": {"ttl_s": 60}}, {"fallback": ["cache"]}])
async def test_one_gateways_answer_is_the_others_for_the_same_caller(store, stage):
    async def once(peer):
        await asyncio.sleep(0.5)
        await (answers({"n": 1}) if len(one.seen) == 1 else breaks)(peer)

    async with two(plan(store.planned, stage), once) as (one, other):
        await call(one, "first", "Authorization: a")
        got = await call(other, "first", "Authorization: a")
        assert (got.outcome, got.json) == ("cached", {"n": 1})
        assert (await call(other, "first", "Authorization: b")).status == 502


@pytest.mark.parametrize(
    ("password", "host", "works"),
    [("s3cret/#", "localhost", 1), ("s3cret?", "localhost", 0), ("s3cret/#", "127.0.0.1", 0)],
)
async def test_a_password_and_tls(tmp_path, caplog, password, host, works):
    authority, port, own = trustme.CA(), free_port(), str(tmp_path / "own.pem")
    authority.cert_pem.write_to_path(ca := str(tmp_path / "ca.pem"))
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(own)
    flags = ["--tls-port", port, "--tls-cert-file", own, "--tls-key-file", own, "--tls-ca-cert-file", ca]
    contents = plan({"url": f"valkeys://{host}:{port}", "password": password, "tls": {"ca": ca, "cert": own}, **ROOMY})
    with valkey(tmp_path, *flags, "--requirepass", "s3cret/#"):
        async with running(contents, answers()) as rig, httpx.AsyncClient(trust_env=False) as admin:
            assert (await call(rig, "first", "X-Budget-Id: r")).status == 200
            status = await admin.get(f"{rig.admin_url}/status")
            probes = await asyncio.to_thread(probe_all, Plan.model_validate_json(rig.text_of(contents)))
    assert (status.json()["store"]["state"] == "up") == probes[-1].works == works
    assert "s3cret" not in f"{status.text} {caplog.text} {probes}"
