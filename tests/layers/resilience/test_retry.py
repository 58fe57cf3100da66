import pytest
from pytest import approx

from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.traffic import TWO, by_host, hosts, poisson, with_spare
from tests.support.upstreams import CHAT, STREAM, Llm, answers, breaks, chunk, hangs, streams


def retried(handler, **stage):
    return Rig(one_stage("http", 1000, **{"idempotent": True, "retry": {}, **stage}), handler)


def in_turn(*handlers):
    remaining = list(handlers)
    return lambda seen: remaining.pop(0)(seen)


def refuses(status, **headers):
    async def handler(seen):
        seen.send({"busy": True}, status, **headers)

    return handler


@pytest.mark.parametrize("failure", [answers(after=100, status=500), breaks, refuses(429), refuses(503)])
async def test_a_failure_is_tried_again_on_another_replica_with_what_is_left(failure):
    rig = retried(by_host(a=failure, b=answers()), upstream=TWO)
    got = await rig.call("/p/s/x")
    first, second = rig.seen
    assert (got.status, got.outcome, rig.metric("retries_total")) == (200, "ok", 1)
    assert second.told_ms == approx(first.told_ms - (second.at - first.at) * 1000) and got.took <= 125
    assert [attempt["role"] for attempt in rig.last_line["attempts"]] == ["first", "retry"]


@pytest.mark.parametrize("status", [400, 404, 501])
async def test_what_would_only_fail_again_is_not_retried(status):
    rig = retried(answers(status=status))
    assert ((await rig.call("/p/s/x")).status, len(rig.seen)) == (status, 1)


@pytest.mark.parametrize(("status", "outcome"), [(500, "error"), (429, "ok")])
async def test_after_the_last_attempt_the_caller_gets_the_upstreams_answer_and_is_told_not_to_retry(status, outcome):
    rig = retried(refuses(status), retry={"attempts": 3})
    got = await rig.call("/p/s/x")
    assert (got.status, got.outcome, got.header("x-should-retry"), len(rig.seen)) == (status, outcome, "false", 3)


@pytest.mark.parametrize(
    ("value", "attempts"), [("0.4", 2), ("2", 1), ("Fri, 01 Jan 2100 00:00:00 GMT", 1), ("soon", 2)]
)
async def test_retry_after_is_waited_for_unless_it_outlasts_the_allowance(value, attempts):
    rig = retried(in_turn(refuses(503, retry_after=value), answers()))
    got = await rig.call("/p/s/x")
    assert len(rig.seen) == attempts and got.took == approx(400 if value == "0.4" else 0, abs=25)


async def test_an_attempt_that_could_not_finish_is_not_made():
    rig = retried(answers(after=400))
    await poisson(5, 4, lambda _: rig.call("/p/s/x"))
    rig.upstream.handler = answers(after=700, status=500)
    assert (await rig.call("/p/s/x")).header("x-budget-decisions") == "no_retry"


@pytest.mark.parametrize("breaker", [False, True])
async def test_an_upstream_that_always_fails_gets_few_extra_attempts(breaker):
    rig = retried(answers(status=500), retry={"attempts": 3}, breaker=breaker)
    calls = await poisson(50, 60, lambda _: rig.call("/p/s/x"))
    print(f"\nalways failing, breaker {breaker}: {len(rig.seen) / len(calls):.3f} attempts a call")
    assert len(rig.seen) <= 1.25 * len(calls)


async def test_generation_is_retried_only_while_the_caller_has_had_nothing():
    dies = streams(chunk({"content": "Hel"}), then=breaks)
    rig = Rig(
        one_stage("openai", 1000, retry={}, first_token_ms=100),
        in_turn(dies, Llm(length=3), hangs, Llm(length=4), dies),
    )
    assert [(await rig.call(GENERATE, body)).words for body in (CHAT, STREAM)] == [3, 4]
    assert "error" in (await rig.call(GENERATE, STREAM)).events[-1] and len(rig.seen) == 5


async def test_a_caller_that_leaves_during_the_pause_is_not_retried():
    rig = retried(refuses(503, retry_after="0.5"))
    await rig.call("/p/s/x", leave_after=100)
    assert (len(rig.seen), rig.last_line["outcome"]) == (1, "cancelled")


@pytest.mark.parametrize(
    ("kind", "path", "body"),
    [
        ("qdrant", "/collections/c/points/batch", {}),
        ("triton", "/v2/models/m/infer", {"parameters": {"sequence_id": 7}}),
        ("openai", "/v1/responses", {"previous_response_id": "r"}),
        ("http", "/charge", {}),
    ],
)
async def test_no_mechanism_ever_repeats_a_write_or_a_sequence(kind, path, body):
    stage = {"retry": {}, "hedge": {"after_ms": 1}, "cache": {"ttl_s": 9}, "fallback": [{"upstream": "spare"}]}
    rig = Rig(with_spare(one_stage(kind, 1000, upstream=TWO, **stage)), answers(after=900, status=500))
    assert (await rig.call("/p/s" + path, body)).status == 500 and hosts(rig.seen).total() == 1


async def test_a_short_stage_does_not_lose_its_retry_to_the_pause():
    plan = one_stage("http", 25, idempotent=True, retry={}, breaker=False)
    rig = Rig(plan, in_turn(*[answers(status=500), answers(after=15)] * 8))
    assert [(await rig.call("/p/s/x")).status for _ in range(8)] == [200] * 8
