"""The timing of sessions and of gRPC calls."""

import asyncio

import pytest

from gateway.core import WireProtocol
from tests.support.rig import Rig, one_stage
from tests.support.virtual_time import pause

STREAM = WireProtocol.GRPC, "/inference.GRPCInferenceService/ModelStreamInfer"
SOCKET = WireProtocol.WEBSOCKET, "/p/s/talk"
HOUR = 3_600_000


def answers_each(*delays_ms):
    """Opens at once, and answers each message after these delays. It never ends the session."""

    async def handler(seen):
        seen.begin()
        async for _ in seen.request.upload.flow():
            for delay_ms in delays_ms:
                await pause(delay_ms)
                seen.write(b"answer")
        await asyncio.Event().wait()

    return handler


@pytest.mark.parametrize(
    ("way", "keys", "sent", "delays_ms", "ends_at_ms", "error"),
    [
        (SOCKET, {}, [HOUR], [], 300_000, "idle_exceeded"),
        (SOCKET, {"until": "first_token"}, [HOUR], [], 300_000, "idle_exceeded"),
        (SOCKET, {"idle_ms": 500, "first_token_ms": 50}, [400, b"a", 400, b"b", HOUR], [], 1300, "idle_exceeded"),
        (SOCKET, {"idle_ms": 500}, [b"a", HOUR], [400, 400], 1300, "idle_exceeded"),
        (SOCKET, {"idle_ms": 500, "stream_ms": 2000}, [400, b"a"] * 10, [], 2000, "stream_exceeded"),
        (
            STREAM,
            {"idle_ms": 500, "first_token_ms": 90, "stream_ms": 9000},
            [b"a", 5000, b"b", HOUR],
            [80],
            9000,
            "stream_exceeded",
        ),
        (STREAM, {"first_token_ms": 90}, [5000, b"a", HOUR], [], 5090, "first_token_exceeded"),
        (STREAM, {"idle_ms": 500}, [b"a", 5000], [2000], 7500, "idle_exceeded"),
    ],
)
async def test_a_session_ends_only_at_its_own_limits(way, keys, sent, delays_ms, ends_at_ms, error):
    rig = Rig(one_stage("triton", 100, upstream={"allow": "/talk"}, grpc_port=1, **keys), answers_each(*delays_ms))
    got = await rig.call_live(*way, *sent)
    await pause(1)
    assert (got.took, rig.last_line["error"]) == (pytest.approx(ends_at_ms, abs=2), error)
    assert (rig.last_line["elapsed_ms"], rig.in_flight) == (0, 0)


@pytest.mark.parametrize(("timeout_ms", "allowance_ms"), [(100, 90), (1000, 950), (5000, 2000)])
async def test_a_callers_timeout_only_shortens_and_leaves_time_for_the_answer(timeout_ms, allowance_ms):
    rig = Rig(one_stage("qdrant", 2000, grpc_port=1, fallback="skip"), lambda _: asyncio.Event().wait())
    got = await rig.call_live(WireProtocol.GRPC, "/qdrant.Points/Search", b"", timeout_ms=timeout_ms)
    await pause(1)
    assert got.outcome == "skipped" and allowance_ms - 5 < got.took < allowance_ms
    assert rig.last_line["remaining_in_ms"] == 2000


async def test_a_message_that_never_comes_is_the_callers_fault_and_reaches_no_upstream():
    rig = Rig(one_stage("qdrant", 200, grpc_port=1), answers_each())
    got = await rig.call_live(WireProtocol.GRPC, "/qdrant.Points/Search", HOUR, b"")
    await pause(1)
    assert got.took < 200 and (rig.last_line["error"], rig.seen) == ("upload_stalled", [])


async def test_a_websocket_is_refused_by_an_upstream_with_shards():
    shards = {"urls": None, "shards": [{"urls": ["http://a"]}, {"urls": ["http://b"]}]}
    rig = Rig(one_stage("qdrant", 100, upstream=shards), answers_each())
    got = await rig.call_live(WireProtocol.WEBSOCKET, "/p/s/collections", HOUR)
    assert (got.status, rig.last_line["error"], rig.seen) == (400, "not_mergeable", [])
