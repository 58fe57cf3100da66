"""Answer lengths and the pace under load, from which the chance of a whole answer follows."""

from random import Random

import pytest

from gateway.forecast.lengths import Lengths
from gateway.forecast.load_curve import LoadCurve


def test_answers_that_were_cut_do_not_make_the_usual_one_look_short():
    lengths, rng = Lengths(), Random(1)
    for _ in range(200):
        tokens, room = rng.randint(1, 100), rng.randint(20, 150)
        lengths.saw(0, min(tokens, room), was_stopped=tokens > room)
    assert lengths.share_within(50) == pytest.approx(0.5, abs=0.07)
    assert lengths.share_within(75, past=50) == pytest.approx(0.5, abs=0.12)
    assert lengths.quantile(0.9) == pytest.approx(90, abs=7)


def test_answers_that_were_all_cut_may_fit_in_much_more_time():
    lengths = Lengths()
    for _ in range(10):
        lengths.saw(0, 100, was_stopped=True)
    assert (lengths.share_within(100), lengths.share_within(200), lengths.quantile(0.5)) == (0, 0.75, None)


@pytest.mark.parametrize("slope", [0, 0.12, 1])
def test_the_slope_is_found_through_noise_and_a_slow_spell_that_raises_the_load(slope):
    curve, rng, load = LoadCurve(), Random(1), 1
    for step in range(600):
        is_slow = 300 <= step < 450
        load = min(max(load + rng.choice([-1, 0, 1]), 5 if is_slow else 1), 10 if is_slow else 4)
        curve.saw(step / 10, load, (0.03 if is_slow else 0.01) * (1 + slope * (load - 1)) * rng.uniform(0.9, 1.1))
    assert curve.s_per_token(60, 8) == pytest.approx(0.01 * (1 + 7 * slope), rel=0.2)


def test_a_pace_is_forgotten_after_a_minute():
    curve = LoadCurve()
    curve.saw(0, 1, 0.01)
    assert (curve.s_per_token(59, 1), curve.s_per_token(61, 1)) == (0.01, None)
