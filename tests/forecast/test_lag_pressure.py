import pytest

from gateway.forecast.loop_lag import TICK_S, LoopLag


def after(*lags_s):
    lag, at = LoopLag(), 0
    for lag_s in lags_s:
        lag.saw_tick(at := at + TICK_S + lag_s, lag_s)
    return lag


def refused(lag, *, is_high=False):
    return lag.share_to_refuse(0.05, is_low=False, is_high=is_high, is_under_way=False)


def test_one_stall_of_a_busy_loop_sheds_nothing():
    assert refused(after(0, 0, 10)) == 0


def test_high_priority_is_shed_later():
    lag = after(*[0.2] * 5)
    assert refused(lag) > 0.3 and refused(lag, is_high=True) == 0


def test_ordinary_timer_jitter_moves_no_allowance():
    assert after(*[0.005] * 10).usual_lag_s == 0


def test_a_stall_is_known_before_the_tick_that_measures_it():
    assert after(0).lag_s(2 * TICK_S + 0.5) == pytest.approx(0.5)
