import pytest

from gateway.forecast.latency import LatencyEstimate
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import CHAT, Llm
from tests.support.virtual_time import pause


@pytest.mark.parametrize(
    ("body", "earlier_calls", "quiet_ms"), [(CHAT, 1, 0), (CHAT | {"logprobs": True}, 1, 0), (CHAT, 11, 60_000)]
)
async def test_a_guess_that_answers_have_disproved_diverts_no_call(body, earlier_calls, quiet_ms):
    rig = Rig(one_stage("openai", 1000, tokens={"ttft_ms": 500}, fallback=["skip"]), Llm(length=5))
    for _ in range(earlier_calls):
        await rig.call(GENERATE, body)
    await pause(quiet_ms)
    assert (await rig.call(GENERATE, body, left=300)).outcome in ("ok", "partial")


def test_thin_traffic_still_has_a_p95():
    estimate = LatencyEstimate()
    for minute in range(20):
        estimate.saw(60 * minute, 0.1)
    assert estimate.slow_s() == 0.1


def test_a_timeout_raises_the_p95_only_until_calls_complete_again():
    estimate = LatencyEstimate()
    estimate.saw_too_short(1.0)
    slow_s = []
    for second in range(100):
        estimate.saw(second, 0.1)
        slow_s.append(estimate.slow_s())
    assert slow_s[10] > 0.5 and slow_s[-1] == 0.1
