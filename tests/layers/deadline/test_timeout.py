import pytest
from pytest import approx

from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import CHAT, STREAM, Llm, chunk, hangs, streams
from tests.support.virtual_time import pause

QUERY = "/p/s/collections/c/points/query"


def audio(first, gaps):
    async def handler(seen):
        seen.begin("audio/pcm")
        for wait in (first, *gaps):
            await pause(wait)
            seen.write(b"\x00\xff")

    return handler


@pytest.mark.parametrize(
    ("kind", "path", "message"),
    [
        ("openai", "/p/s/v1/embeddings", lambda body: body["error"]["message"]),
        ("openai", "/p/s/v1/messages", lambda body: body["type"] == "error" and body["error"]["message"]),
        ("triton", "/p/s/v2/models/m/infer", lambda body: body["error"]),
        ("qdrant", QUERY, lambda body: body["status"]["error"]),
        ("http", "/p/s/x", lambda body: body["detail"]),
    ],
)
async def test_a_timeout_is_on_time_and_in_the_clients_shape(kind, path, message):
    rig = Rig(one_stage(kind, 200), hangs)
    got = await rig.call(path, {})
    assert (got.status, got.outcome, got.header("x-should-retry")) == (504, "timeout", "false")
    assert 196 <= got.took <= 200 and rig.seen[0].aborted_at is not None and rig.in_flight == 0
    assert "p/s" in message(got.json) and "200 ms" in message(got.json)


async def test_a_200_whose_body_stalls_is_a_timeout():
    async def stalls(seen):
        seen.begin("application/json", content_length=100)
        seen.write(b'{"a":')
        await hangs(seen)

    assert (await Rig(one_stage("http", 200), stalls).call("/p/s/x")).status == 504


@pytest.mark.parametrize("content_type", ["application/json", "audio/wav"])
@pytest.mark.parametrize("budget_ms", [8, 200])
async def test_a_stalled_upload_is_a_timeout(content_type, budget_ms):
    rig = Rig(one_stage("http", budget_ms), hangs)
    got = await rig.call("/p/s/x", (b"{", 3_600_000, b"}"), headers={"content-type": content_type})
    assert (got.status, got.json["code"]) == (504, "upload_stalled")
    assert got.arrivals[0] <= budget_ms


async def test_a_slow_upload_is_charged_to_the_allowance():
    rig = Rig(one_stage("http", 200), hangs)
    await rig.call("/p/s/x", (b"{", 150, b"}"))
    assert rig.seen[0].told_ms == approx(47)


@pytest.mark.parametrize("body", [CHAT, STREAM])
async def test_a_role_chunk_and_pings_are_not_a_first_token(body):
    waits = streams(chunk({"role": "assistant", "content": ""}), *[b": ping\n\n"] * 100, gap=30)
    got = await Rig(one_stage("openai", 2000, first_token_ms=200), waits).call(GENERATE, body)
    assert (got.status, got.json["error"]["code"], got.took) == (504, "first_token_exceeded", approx(200))


async def test_first_token_ms_is_not_held_against_an_answer_that_comes_whole():
    rig = Rig(one_stage("openai", 2000, first_token_ms=100), Llm(length=50))
    assert (await rig.call(GENERATE, CHAT | {"response_format": {"type": "json_object"}})).status == 200


async def test_idle_ms_ends_a_stalled_answer_however_often_it_pings():
    stalls = streams(chunk({"content": "Hi"}), *[b": ping\n\n"] * 100, gap=30)
    rig = Rig(one_stage("openai", 2000, idle_ms=100), stalls)
    got = await rig.call(GENERATE, STREAM)
    assert (got.text, got.finishes, got.took) == ("Hi", ["length"], approx(130))
    assert got.events[-2]["x_budget"] == {"cut": "idle_exceeded"} and b": ping" in got.body


async def test_a_caller_that_reads_slowly_is_not_an_idle_upstream():
    rig = Rig(one_stage("openai", 200, until="first_token", idle_ms=100), Llm(length=30, per_token=50))
    got = await rig.call(GENERATE, STREAM, read_ms=400)
    assert (got.words, got.finishes) == (30, ["stop"])


@pytest.mark.parametrize("body", [CHAT, STREAM])
async def test_until_first_token_limits_only_that_wait(body):
    model = Llm(length=100)
    rig = Rig(one_stage("openai", 200, until="first_token", tokens={"ms_per_token": 10}), model)
    got = await rig.call(GENERATE, body)
    assert (got.words, got.outcome, "max_tokens" in rig.seen[0].json) == (100, "ok", False)
    charged = (30, 1020) if body is STREAM else (1020, None)
    assert (rig.last_line["elapsed_ms"], rig.last_line.get("total_ms")) == charged
    model.ttft = 400
    assert (await rig.call(GENERATE, body)).status == 504


async def test_stream_ms_ends_an_endless_answer():
    got = await Rig(one_stage("openai", 200, until="first_token", stream_ms=1000), Llm()).call(GENERATE, STREAM)
    assert (got.finishes, got.took) == (["length"], approx(1030))


async def test_a_stall_after_the_first_token_ends_even_with_no_idle_ms():
    rig = Rig(one_stage("openai", 200, until="first_token"), streams(chunk({"content": "Hi"}), then=hangs))
    assert (await rig.call(GENERATE, STREAM)).took == approx(30_010)


async def test_audio_flows_as_it_arrives_past_a_first_byte_budget():
    rig = Rig(one_stage("openai", 100, until="first_token"), audio(80, [200, 200]))
    got = await rig.call("/p/s/v1/audio/speech", {})
    assert (got.whole, got.arrivals, rig.last_line["elapsed_ms"]) == (True, approx([80, 280, 480]), 80)


async def test_a_byte_stream_that_overruns_is_visibly_incomplete():
    rig = Rig(one_stage("http", 300), audio(80, [200, 200]))
    got = await rig.call("/p/s/speak")
    assert (got.status, got.whole, len(got.arrivals), rig.last_line["outcome"]) == (200, False, 2, "timeout")


async def test_a_caller_that_stops_reading_holds_nothing_for_long():
    rig = Rig(one_stage("openai", 300), Llm())
    got = await rig.call(GENERATE, STREAM, read_ms=3_600_000)
    assert (got.whole, got.took, rig.last_line["error"], rig.in_flight) == (False, approx(1300), "caller_too_slow", 0)
    assert rig.seen[0].aborted_at - rig.seen[0].at <= 0.3
