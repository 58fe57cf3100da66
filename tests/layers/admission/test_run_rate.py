"""The pace of new runs, for a stage with 4 slots that serves 100 calls a second, one second into a run."""

from gateway.layers.admission.run_rate import RunRate


def overloaded():
    """Returns it at time 3, after every other call has been lost to the queue."""
    rate = RunRate(lead_s=1, run_s=2)
    for tick in range(600):
        rate.saw_run()
        rate.saw(tick / 200, None, 4 * tick / 200, 4, lost=tick % 2 == 0)
    return rate


def admitted(rate, at, burst):
    return sum(not rate.is_exceeded(at) and rate.admit(at) is None for _ in range(burst))


def test_runs_that_come_in_bursts_still_keep_the_stage_busy():
    rate = overloaded()
    assert 75 <= sum(admitted(rate, 3 + step / 5, 60) for step in range(5)) <= 125


def test_pacing_ends_with_the_overload_so_that_the_next_burst_can_queue():
    rate = overloaded()
    for tick in range(100):
        rate.saw_run()
        rate.saw(3 + tick / 20, None, 12 + tick * 0.04, 4, lost=False)
    assert admitted(rate, 8, 200) == 200
