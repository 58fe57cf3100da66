"""gRPC ports: which stage a call is for, who may call, health checks, reloads and stopping."""

import asyncio
import json

import grpc
import httpx
import pytest
import trustme

from gateway.client import attach, budget
from gateway.server import gateway
from tests.support.grpc_loopback import METHOD, Server, echo, grpc_stage, result_of, running_grpc, silent
from tests.support.loopback import until
from tests.support.ports import free_port

pytestmark = pytest.mark.sockets


async def test_stages_share_a_port_by_metadata():
    plan = grpc_stage(budget_ms=10_000, pipeline={"budget_ms": 30_000})
    plan["upstreams"]["v"] = {"kind": "grpc", "urls": "grpc://1"}
    stages = plan["pipelines"]["p"]["stages"]
    stages.append(stages[0] | {"name": "second", "upstream": "v"})
    async with running_grpc(plan, echo, echo) as rig:
        assert (await rig.call(x_budget_stage="p/second")).code == "OK"
        unnamed, misspelt = await rig.call(), await rig.call(x_budget_stage="p/secnd")
    assert not rig.grpc_seen and "x-budget-stage" not in rig.servers[1].seen[0].metadata
    assert unnamed.code == "INVALID_ARGUMENT" and "x-budget-stage, with one of: p/s, p/second" in unnamed.details
    assert "Did you mean 'p/second'?" in misspelt.details


async def test_a_call_for_another_stage_never_goes_to_the_ports_only_one():
    async with running_grpc(grpc_stage(), echo) as rig:
        assert (await rig.call(x_budget_stage="p/other")).code == "INVALID_ARGUMENT" and not rig.grpc_seen


async def test_http_to_a_stage_that_has_only_grpc_names_the_port():
    async with running_grpc(grpc_stage(), echo) as rig:
        got = await (await rig.connect()).call("GET /p/s/x")
    assert got.json["code"] == "wrong_protocol" and rig.address.partition(":")[2] in got.json["detail"]


async def test_keys_are_checked_and_only_the_plans_reaches_the_upstream():
    plan = grpc_stage(upstream={"headers": {"Api-Key": "plans"}}) | {"auth": {"keys": "open"}}
    async with running_grpc(plan, echo) as rig:
        assert (await rig.call(x_gateway_key="shut")).code == (await rig.call()).code == "UNAUTHENTICATED"
        assert (await rig.call(x_gateway_key="open", authorization="callers", api_key="callers")).code == "OK"
    (seen,) = rig.grpc_seen
    assert seen.metadata["api-key"] == "plans" and not {"callers", "open"} & {*seen.metadata.values()}


@pytest.mark.parametrize(("allow", "code"), [([], "PERMISSION_DENIED"), (["RepositoryModelUnload"], "OK")])
async def test_an_operator_method_needs_allow(allow, code):
    async with running_grpc(grpc_stage("triton", upstream={"allow": allow}), echo) as rig:
        assert (await rig.call(b"", "/inference.GRPCInferenceService/RepositoryModelUnload")).code == code


@pytest.mark.parametrize(("size", "words"), [(1_500_000, "limits.max_body_mb"), (5_000_000, "larger than max")])
async def test_a_message_past_the_limit_is_refused(size, words):
    async with running_grpc(grpc_stage("qdrant", limits={"max_body_mb": 1}), echo) as rig:
        got = await rig.call(bytes(size), "/qdrant.Points/Upsert")
    assert got.code == "RESOURCE_EXHAUSTED" and words in got.details and not rig.grpc_seen


async def test_each_call_counts_towards_the_connection_limit():
    async with running_grpc(grpc_stage(limits={"max_connections": 2}), silent) as rig:
        held = [rig.channel.unary_unary(METHOD)(b"") for _ in range(2)]
        await until(lambda: len(rig.grpc_seen) == 2)
        got = await rig.call()
        assert got.code == "RESOURCE_EXHAUSTED" and "limits.max_connections" in got.details
        assert all(call.cancel() for call in held)


@pytest.mark.parametrize(("answer", "state"), [(b"\x08\x01", "ready"), (None, "ready"), (b"\x08\x02", "down")])
async def test_the_standard_health_check_decides_and_a_server_may_lack_it(answer, state):
    async def health(seen):
        await seen.read()
        await (seen.context.write(answer) if answer else seen.context.abort(grpc.StatusCode.UNIMPLEMENTED))

    plan = grpc_stage(upstream={"health": {"interval_s": 0.05, "timeout_s": 30}})
    async with running_grpc(plan, health) as rig, httpx.AsyncClient(trust_env=False) as admin:
        await until(lambda: len(rig.grpc_seen) > 2)
        (replica,) = (await admin.get(f"{rig.admin_url}/status")).json()["upstreams"]["u"]["replicas"]
    assert (replica["state"], rig.grpc_seen[0].method) == (state, "/grpc.health.v1.Health/Check")


async def test_a_reload_moves_the_port_and_the_address_and_lets_a_stream_go_on(tmp_path):
    async with running_grpc(grpc_stage(), echo, echo, path=tmp_path / "plan.yaml") as rig:
        before = rig.channel.stream_stream(METHOD)()
        await before.write(b"a")
        await before.read()
        rig.write(rig.addressed(grpc_stage(upstream={"urls": "grpc://1"}, grpc_port=(port := free_port()))))
        await until(lambda: rig.log.of("plan"))
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as moved:
            assert await moved.unary_unary(METHOD)(b"new", wait_for_ready=True) == b"new" and rig.servers[1].seen
        await before.write(b"b")
        assert await before.read() == b"b"
        before.cancel()


async def test_a_reload_that_changes_only_grpc_urls_takes_effect(tmp_path):
    plan = grpc_stage("qdrant")
    async with running_grpc(plan, echo, echo, path=tmp_path / "plan.yaml") as rig:
        rig.write(rig.addressed(json.loads(json.dumps(plan).replace("grpc://0", "grpc://1"))))
        await until(lambda: rig.log.of("plan"))
        await rig.call(b"", "/qdrant.Points/Count")
    assert [len(server.seen) for server in rig.servers] == [0, 1]


async def test_a_stop_lets_a_call_finish_and_ends_a_stream_with_its_reason(monkeypatch):
    monkeypatch.setattr(gateway, "MIN_DRAIN_S", 0)
    may_answer = asyncio.Event()

    async def handler(seen):
        await may_answer.wait()
        await echo(seen)

    async with running_grpc(grpc_stage("triton", 2000), handler) as rig:
        stream = rig.channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")()
        unary = asyncio.create_task(rig.call(b"", "/inference.GRPCInferenceService/ModelInfer"))
        await until(lambda: len(rig.grpc_seen) == 2)
        rig.stop()
        await asyncio.sleep(0.1)
        may_answer.set()
        ended = await result_of(stream)
        assert ((await unary).code, ended.code) == ("OK", "UNAVAILABLE") and "stopping" in ended.details
        await rig.serving


async def test_tls_on_both_sides_with_a_client_certificate_and_a_renewal(tmp_path):
    old, new = trustme.CA(), trustme.CA()
    old.cert_pem.write_to_path(tmp_path / "ca.pem")
    old.issue_cert("gateway.test").private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
    old.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    pair = old.issue_cert("localhost").private_key_and_cert_chain_pem.bytes()
    demanding = grpc.ssl_server_credentials([(pair, pair)], old.cert_pem.bytes(), require_client_auth=True)

    async def code_when_trusting(authority):
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
        async with grpc.aio.secure_channel(rig.address, credentials) as channel:
            return (await result_of(channel.unary_unary(METHOD)(b""))).code

    async with Server(echo, demanding) as server:
        upstream = {"urls": f"dns+grpcs://localhost:{server.port}", "tls": {"ca": "ca.pem", "cert": "client.pem"}}
        plan = grpc_stage(upstream=upstream) | {"tls": {"cert": "own.pem"}}
        async with running_grpc(plan, echo, path=tmp_path / "plan.yaml") as rig:
            assert await code_when_trusting(old) == "OK"
            new.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
            await until(lambda: rig.log.of("plan"))
            assert (await code_when_trusting(new), await code_when_trusting(old)) == ("OK", "UNAVAILABLE")


@pytest.mark.parametrize(("name", "tls"), [("other.test", {"ca": "ca.pem"}), ("127.0.0.1", None)])
async def test_an_upstream_with_the_wrong_certificate_gets_nothing(tmp_path, name, tls):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    pair = authority.issue_cert(name).private_key_and_cert_chain_pem.bytes()
    async with Server(echo, grpc.ssl_server_credentials([(pair, pair)])) as server:
        plan = grpc_stage(upstream={"urls": server.url, "tls": tls})
        async with running_grpc(plan, echo, path=tmp_path / "plan.yaml") as rig:
            got = await rig.call()
    assert got.code == "UNAVAILABLE" and "certificate" in got.details and not server.seen


async def test_attach_stamps_any_channel_and_keeps_the_calls_own_metadata():
    async with running_grpc(grpc_stage(), echo) as rig:
        with attach(attach(grpc.insecure_channel(rig.address))) as channel, budget(9000, priority="low") as run:
            method, own = channel.unary_unary(METHOD), [("own", "1")]
            await asyncio.to_thread(method, b"", metadata=own)
            await asyncio.to_thread(method.with_call, b"", None, own)
            await attach(rig.channel).stream_unary(METHOD)(iter([b""]), metadata=grpc.aio.Metadata(*own))
        lines = await rig.lines(3)
    assert {(line["budget_id"], line["priority"]) for line in lines} == {(run.id, "low")}
    assert all(line["remaining_in_ms"] < 9000 for line in lines) and all(seen.metadata["own"] for seen in rig.grpc_seen)


@pytest.mark.parametrize("limit", ["max_body_mb", "max_connections"])
async def test_a_reload_that_the_library_could_not_follow_is_refused(tmp_path, limit):
    plan = grpc_stage(limits={limit: 10})
    async with running_grpc(plan, echo, path=tmp_path / "plan.yaml") as rig:
        rig.write(rig.addressed(plan | {"limits": {limit: 21}}))
        (line,) = await rig.lines(event="plan")
    assert f"limits.{limit} over 20 takes a restart" in line["error"]
