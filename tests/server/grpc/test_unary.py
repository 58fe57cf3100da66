"""Unary calls over real gRPC: what passes unchanged, and how each mechanism shows."""

import asyncio

import grpc
import pytest

from gateway.server.hosting import listen, url_of
from tests.support.grpc_loopback import METHOD, Server, echo, fails, grpc_stage, running_grpc, silent
from tests.support.loopback import until
from tests.support.ports import absent_url, free_port

pytestmark = pytest.mark.sockets

Status = grpc.StatusCode
INFER, COUNT = "/inference.GRPCInferenceService/ModelInfer", "/qdrant.Points/Count"
# A method known to be unary, one that the plan lists, and one that might be any kind of call.
WAYS = pytest.mark.parametrize(
    ("kind", "method", "keys"),
    [("qdrant", COUNT, {}), ("grpc", METHOD, {"idempotent": "Method"}), ("grpc", METHOD, {})],
)


@WAYS
@pytest.mark.parametrize("message", [b"", b"asked", bytes(6 << 20)], ids=len)
async def test_messages_and_metadata_pass_both_ways(kind, method, keys, message):
    async def handler(seen):
        await seen.context.send_initial_metadata([("own", "head")])
        seen.context.set_trailing_metadata([("own-bin", b"\0\n\xff"), ("twice", "1"), ("twice", "2")])
        await echo(seen)

    async with running_grpc(grpc_stage(kind, **keys), handler) as rig:
        got = await rig.call(message, method, asked_bin=b"\r\n\xfe", x_budget_id="run-1")
        (line,), (seen,) = await rig.lines(), rig.grpc_seen
    assert (got.code, got.messages, got.outcome, got.head["own"]) == ("OK", [message], "ok", "head")
    assert got.trailers == (("own-bin", b"\0\n\xff"), ("twice", "1"), ("twice", "2"))
    assert (seen.method, seen.metadata["asked-bin"]) == (method, b"\r\n\xfe")
    assert got.head["x-budget-id"] == seen.metadata["x-budget-id"] == "run-1"
    assert 15 < seen.timeout_s <= 30.2 and 15_000 < int(seen.metadata["x-remaining-budget-ms"]) < 30_000
    assert (line["protocol"], line["grpc_status"], line["request_bytes"]) == ("grpc", "OK", len(message))


@WAYS
async def test_every_status_passes_with_its_message_and_trailers(kind, method, keys):
    async def handler(seen):
        await fails(Status[seen.metadata["code"]], "Nö: 100%\n", (("why-bin", b"\1"),))(seen)

    async with running_grpc(grpc_stage(kind, breaker=False, **keys), handler) as rig:
        for status in list(Status)[1:]:
            got = await rig.call(b"", method, code=status.name)
            assert (got.code, got.details, got.trailers) == (status.name, "Nö: 100%\n", (("why-bin", b"\1"),))
        assert [line["grpc_status"] for line in await rig.lines(16)] == [status.name for status in Status][1:]


@pytest.mark.parametrize(
    ("status", "message", "opens"),
    [
        (Status.INTERNAL, "", True),
        (Status.UNAVAILABLE, "", True),
        (Status.RESOURCE_EXHAUSTED, "Busy", True),
        (Status.RESOURCE_EXHAUSTED, "Received message larger than max (9 vs. 4)", False),
        (Status.INVALID_ARGUMENT, "", False),
        (Status.UNIMPLEMENTED, "", False),
    ],
)
async def test_only_the_servers_own_faults_open_the_breaker_of_both_protocols(status, message, opens):
    async with running_grpc(grpc_stage("qdrant", breaker={"min_calls": 4}), fails(status, message)) as rig:
        last = [await rig.call(b"", COUNT) for _ in range(6)][-1]
        over_http = await (await rig.connect()).call("POST /p/s/collections/c/points/count", body={})
    assert (last.outcome == "shed", over_http.outcome == "shed") == (opens, opens)
    assert last.code == ("UNAVAILABLE" if opens else status.name)


@WAYS
async def test_a_late_call_ends_with_the_usual_message_and_is_cancelled(kind, method, keys):
    async with running_grpc(grpc_stage(kind, 500, **keys), silent) as rig:
        got = await rig.call(b"", method)
        await rig.grpc_seen[0].ended.wait()
    assert (got.code, got.outcome, dict(got.trailers)) == (
        "DEADLINE_EXCEEDED",
        "timeout",
        {"x-budget-error": "deadline_exceeded"},
    )
    assert got.details.startswith("Stage p/s: The upstream did not finish in time.") and rig.grpc_seen[0].was_cancelled


async def test_the_callers_timeout_shortens_the_call_but_not_its_run():
    async with running_grpc(grpc_stage(), echo) as rig:
        await rig.call(timeout=10, x_budget_id="run")
        await rig.call(timeout=1000, x_budget_id="run")
        short, long = await rig.lines(2)
    assert 5000 < short["allowance_ms"] < 10_100 and short["remaining_in_ms"] == 30_000
    assert 15_000 < long["allowance_ms"] < 30_000 and rig.grpc_seen[1].timeout_s < 30.2


async def test_a_caller_that_leaves_cancels_the_upstream():
    async with running_grpc(grpc_stage("qdrant"), silent) as rig:
        call = rig.channel.unary_unary(COUNT)(b"")
        await until(lambda: rig.grpc_seen and rig.grpc_seen[0].messages)
        call.cancel()
        await rig.grpc_seen[0].ended.wait()
        assert (await rig.lines())[0]["outcome"] == "cancelled"


async def test_observe_mode_sets_no_timeout_of_its_own():
    async def slow(seen):
        await asyncio.sleep(0.05)
        await echo(seen)

    async with running_grpc(grpc_stage("qdrant", 5, mode="observe"), slow) as rig:
        assert (await rig.call(b"", COUNT)).code == (await rig.call(b"", COUNT, timeout=40)).code == "OK"
        assert [line["would"] for line in await rig.lines(2)] == ["timeout"] * 2
    assert rig.grpc_seen[0].timeout_s is None and rig.grpc_seen[1].timeout_s > 20


async def test_a_straggler_is_hedged_and_cancelled():
    calls = []

    async def first_is_slow(seen):
        calls.append(seen)
        await (silent if len(calls) == 1 else echo)(seen)

    upstream = {"urls": ["grpc://0", "grpc://1"]}
    plan = grpc_stage(upstream=upstream, idempotent="/test.Service/*", hedge={"after_ms": 300, "max_extra": 1})
    async with running_grpc(plan, first_is_slow, first_is_slow) as rig:
        got = await rig.call()
        await calls[0].ended.wait()
    assert (got.messages, got.head["x-budget-decisions"], calls[0].was_cancelled) == (
        [b"asked"],
        "hedge, hedge_won",
        True,
    )


@pytest.mark.parametrize(("idempotent", "sent"), [(True, 3), ("Other", 1)])
async def test_only_a_listed_method_is_retried_or_sent_to_a_fallback(idempotent, sent):
    plan = grpc_stage(idempotent=idempotent, retry=True, fallback=[{"upstream": "spare"}])
    plan["upstreams"]["spare"] = {"kind": "grpc", "urls": "grpc://1"}
    async with running_grpc(plan, fails(Status.UNAVAILABLE), echo) as rig:
        got = await rig.call()
    assert sum(len(server.seen) for server in rig.servers) == sent
    assert (got.code, got.outcome) == (("OK", "fallback") if sent > 1 else ("UNAVAILABLE", "error"))


async def test_a_write_that_never_left_goes_to_another_replica():
    async with running_grpc(grpc_stage(upstream={"urls": [absent_url(), "grpc://0"]}), echo) as rig:
        got = await rig.call()
    assert (got.messages, got.head["x-budget-decisions"]) == ([b"asked"], "failover")


async def test_a_replica_is_used_again_as_soon_as_it_is_back():
    port = free_port()
    async with running_grpc(grpc_stage(upstream={"urls": f"127.0.0.1:{port}"}), echo) as rig:
        for _ in range(2):
            away = await rig.call()
            async with Server(echo, port=port):
                assert (away.code, (await rig.call()).code) == ("UNAVAILABLE", "OK")


async def test_a_full_queue_is_resource_exhausted_with_a_time_to_wait():
    plan = grpc_stage(upstream={"pool": "gpu"}) | {"pools": {"gpu": {"max_concurrency": 1, "max_queue": 0}}}
    async with running_grpc(plan, silent) as rig:
        first = rig.channel.unary_unary(METHOD)(b"")
        await until(lambda: rig.grpc_seen)
        got = await rig.call()
        first.cancel()
    assert (got.code, got.outcome) == ("RESOURCE_EXHAUSTED", "shed") and int(dict(got.trailers)["retry-after"]) >= 1


async def test_a_cached_answer_keeps_its_trailers_and_errors_are_not_kept():
    async def handler(seen):
        seen.context.set_trailing_metadata([("cost", "3")])
        await (fails(Status.NOT_FOUND) if "fail" in seen.metadata else echo)(seen)

    async with running_grpc(grpc_stage("qdrant", cache={"ttl_s": 60}), handler) as rig:
        answers = [await rig.call(message, COUNT) for message in (b"a", b"a", b"b")]
        errors = [await rig.call(b"a", COUNT, fail="1") for _ in range(2)]
    assert [(each.outcome, *each.messages) for each in answers] == [("ok", b"a"), ("cached", b"a"), ("ok", b"b")]
    assert answers[1].trailers == (("cost", "3"),) and {each.outcome for each in errors} == {"ok"}


async def test_a_sequences_request_is_neither_repeated_nor_cancelled():
    in_sequence, may_answer = b"\x22\x11\x0a\x0bsequence_id\x12\x02\x10\x07", asyncio.Event()

    async def handler(seen):
        await may_answer.wait()
        await echo(seen)

    async with running_grpc(grpc_stage("triton", 500, hedge={"after_ms": 1, "max_extra": 1}), handler) as rig:
        assert (await rig.call(in_sequence, INFER)).code == "DEADLINE_EXCEEDED"
        may_answer.set()
        await rig.grpc_seen[0].ended.wait()
    assert [seen.was_cancelled for seen in rig.grpc_seen] == [False]


async def test_a_static_error_has_the_matching_code():
    plan = grpc_stage(fallback=[{"static": {"text": "Try later.", "status": 429}}])
    async with running_grpc(plan, fails(Status.INTERNAL)) as rig:
        got = await rig.call()
    assert (got.code, got.details, got.outcome) == ("RESOURCE_EXHAUSTED", "Try later.", "static")


@pytest.mark.parametrize(("idempotent", "code"), [(True, "OK"), (False, "INTERNAL")])
async def test_skip_never_answers_for_a_write(idempotent, code):
    async with running_grpc(grpc_stage(idempotent=idempotent, fallback="skip"), fails(Status.INTERNAL)) as rig:
        assert (await rig.call()).code == code


async def test_a_server_that_never_finishes_connecting_is_blamed_and_not_the_caller():
    with listen("127.0.0.1", 0) as mute:
        async with running_grpc(grpc_stage(budget_ms=300, upstream={"urls": url_of(mute)}), echo) as rig:
            assert (await rig.call()).trailers == (("x-budget-error", "deadline_exceeded"),)


async def test_an_answer_past_the_limit_names_it():
    async def large(seen):
        await seen.context.write(bytes(3 << 20))

    async with running_grpc(grpc_stage("qdrant", limits={"max_body_mb": 1, "buffer_mb": 2}), large) as rig:
        got = await rig.call(b"", COUNT)
    assert (got.code, got.outcome) == ("RESOURCE_EXHAUSTED", "shed") and "limits.buffer_mb" in got.details
