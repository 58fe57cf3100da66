"""The three kinds of stream over real gRPC."""

import asyncio
import itertools

import grpc
import pytest
from tritonclient.grpc import service_pb2

from tests.support.grpc_loopback import METHOD, echo, grpc_stage, result_of, running_grpc, silent
from tests.support.loopback import until

pytestmark = pytest.mark.sockets

STREAM_INFER = "/inference.GRPCInferenceService/ModelStreamInfer"


def writes(messages, code=grpc.StatusCode.OK, *, stalls=False):
    async def handler(seen):
        await seen.read()
        for message in messages:
            await seen.context.write(message)
        if stalls:
            await asyncio.Event().wait()
        seen.context.set_code(code)
        seen.context.set_details("Said.")
        seen.context.set_trailing_metadata([("own", "trailer")])

    return handler


@pytest.mark.parametrize("idempotent", [True, False])
@pytest.mark.parametrize("messages", [[], [b""], [b"a"], [b"", b"a", b"", b""]])
@pytest.mark.parametrize("code", [grpc.StatusCode.OK, grpc.StatusCode.NOT_FOUND, grpc.StatusCode.INTERNAL])
async def test_a_servers_stream_keeps_each_message_and_its_ending(idempotent, messages, code):
    async with running_grpc(grpc_stage(idempotent=idempotent), writes(messages, code)) as rig:
        got = await result_of(rig.channel.unary_stream(METHOD)(b""))
        (line,) = await rig.lines()
    assert (got.messages, got.code, got.trailers) == (messages, code.name, (("own", "trailer"),))
    assert got.details == "Said." or code.name == "OK"
    assert line["status"] == {"OK": 200, "NOT_FOUND": 404, "INTERNAL": 500}[code.name]
    assert (line["grpc_status"], line["outcome"]) == (code.name, "error" if code.name == "INTERNAL" else "ok")


@pytest.mark.parametrize("idempotent", [True, False])
@pytest.mark.parametrize("messages", [[], [b""], [b"a", b"", b"c"]])
async def test_a_callers_stream_arrives_whole(idempotent, messages):
    async def count(seen):
        while await seen.read() is not None:
            pass
        await seen.context.write(b"%d" % len(seen.messages))

    async with running_grpc(grpc_stage(idempotent=idempotent), count) as rig:
        assert await rig.channel.stream_unary(METHOD)(iter(messages)) == b"%d" % len(messages)
    assert rig.grpc_seen[0].messages == messages


@pytest.mark.parametrize("idempotent", [True, False])
async def test_the_two_sides_take_turns(idempotent):
    async with running_grpc(grpc_stage(idempotent=idempotent), echo) as rig:
        call = rig.channel.stream_stream(METHOD)()
        for message in (b"a", b"", b"c"):
            await call.write(message)
            assert await call.read() == message
        await call.done_writing()
        assert await call.code() is grpc.StatusCode.OK


async def test_a_caller_may_wait_for_the_servers_head():
    async def greets(seen):
        await seen.context.send_initial_metadata([("ready", "yes")])
        await echo(seen)

    async with running_grpc(grpc_stage(), greets) as rig:
        call = rig.channel.stream_stream(METHOD)()
        assert (await call.initial_metadata())["ready"] == "yes"
        call.cancel()


async def test_a_cancelled_stream_never_looks_finished_to_the_server():
    async with running_grpc(grpc_stage(), echo) as rig:
        for _ in range(40):
            call = rig.channel.stream_stream(METHOD)()
            await call.write(b"half")
            await call.read()
            call.cancel()
            await rig.grpc_seen[-1].ended.wait()
    assert all(seen.was_cancelled for seen in rig.grpc_seen)


async def test_a_refusal_passes_unchanged_while_messages_are_still_being_sent():
    async def refuses(seen):
        await seen.read()
        await seen.context.abort(grpc.StatusCode.INVALID_ARGUMENT, "Not that.")

    async with running_grpc(grpc_stage(), refuses) as rig:
        for _ in range(40):  # the log shows it, since this caller's own library may report INTERNAL
            await result_of(rig.channel.stream_stream(METHOD)(itertools.repeat(bytes(1000))))
        assert {line["grpc_status"] for line in await rig.lines(40)} == {"INVALID_ARGUMENT"}


async def stops_growing(count):
    before = None
    while before != (before := count()):  # noqa: ASYNC110 (nothing signals that a writer is held up)
        await asyncio.sleep(0.3)
    return before


async def test_a_slow_reader_holds_up_the_writer_in_both_directions():
    sent = {"caller": 0, "server": 0}

    async def pour(write, side):
        for _ in range(400):
            await write(bytes(1 << 20))
            sent[side] += 1

    async with running_grpc(grpc_stage(), lambda seen: pour(seen.context.write, "server")) as rig:
        call = rig.channel.stream_stream(METHOD)()
        pouring = asyncio.create_task(pour(call.write, "caller"))
        await until(lambda: all(sent.values()))
        assert await stops_growing(lambda: max(sent.values())) < 200
        pouring.cancel()


@pytest.mark.parametrize(
    ("keys", "messages", "error"),
    [
        ({"budget_ms": 500}, [b"a", b"b"], "deadline_exceeded"),
        ({"first_token_ms": 300}, [], "first_token_exceeded"),
        ({"idle_ms": 300}, [b"a", b"b"], "idle_exceeded"),
        ({"budget_ms": 1000, "until": "first_token", "stream_ms": 1200}, [b"a"], "stream_exceeded"),
    ],
)
async def test_a_servers_stream_ends_at_each_limit_with_a_status(keys, messages, error):
    async with running_grpc(grpc_stage(**keys), writes(messages, stalls=True)) as rig:
        got = await result_of(rig.channel.unary_stream(METHOD)(b""))
        await rig.grpc_seen[0].ended.wait()
    assert (got.messages, got.code, got.trailers) == (messages, "DEADLINE_EXCEEDED", (("x-budget-error", error),))


async def test_a_stream_whose_server_dies_does_not_end_as_ok():
    async with running_grpc(grpc_stage(), writes([b"a", b"b"], stalls=True)) as rig:
        call = rig.channel.unary_stream(METHOD)(b"")
        got = asyncio.create_task(result_of(call))
        await call.initial_metadata()
        await rig.servers[0].server.stop(None)
        assert ((await got).code, (await rig.lines())[0]["outcome"]) == ("UNAVAILABLE", "error")


async def test_a_message_past_the_limit_ends_a_stream_that_may_be_longer_in_all():
    async with running_grpc(grpc_stage(limits={"max_body_mb": 1, "buffer_mb": 2}), echo) as rig:
        call = rig.channel.stream_stream(METHOD)()
        for _ in range(5):
            await call.write(bytes(1 << 20))
            await call.read()
        await call.write(bytes(1_500_000))
        assert (await call.code()).name == "RESOURCE_EXHAUSTED" and "limits.max_body_mb" in await call.details()
        await rig.grpc_seen[0].ended.wait()
    assert rig.grpc_seen[0].was_cancelled


async def test_tritons_stream_outlives_its_allowance_and_gives_its_slot_back():
    upstream = {"max_concurrency": 1, "forward": ["priority", "timeout"]}
    plan = grpc_stage("triton", 500, upstream=upstream, model="planned", idle_ms=100, priority="low")
    asked = service_pb2.ModelInferRequest(model_name="own", model_version="2", raw_input_contents=[b"\1"])
    asked.parameters["priority"].int64_param = 1
    async with running_grpc(plan, echo) as rig:
        call = rig.channel.stream_stream(STREAM_INFER, service_pb2.ModelInferRequest.SerializeToString)()
        await call.initial_metadata()
        await asyncio.sleep(0.7)
        assert (await rig.call(b"", STREAM_INFER.replace("Stream", ""))).outcome == "ok"
        await call.write(asked)
        sent = service_pb2.ModelInferRequest.FromString(await call.read())
        await call.done_writing()
        line = (await rig.lines(2))[1]
    assert (sent.model_name, sent.model_version, sent.raw_input_contents) == ("planned", "", [b"\1"])
    assert {name: value.uint64_param for name, value in sent.parameters.items()} == {"priority": 3}
    assert (
        line["elapsed_ms"] < 500 < line["total_ms"] and line["outcome"] == "ok" and rig.grpc_seen[0].timeout_s is None
    )


@pytest.mark.parametrize(("keys", "error"), [({"first_token_ms": 300}, "first_token"), ({"stream_ms": 300}, "stream")])
async def test_tritons_stream_ends_at_a_limit_that_the_plan_states(keys, error):
    async with running_grpc(grpc_stage("triton", **keys), silent) as rig:
        call = rig.channel.stream_stream(STREAM_INFER)()
        await call.write(b"")
        assert (await result_of(call)).trailers == (("x-budget-error", f"{error}_exceeded"),)
