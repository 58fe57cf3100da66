from hypothesis import given
from hypothesis import strategies as st

from gateway.plan.auto_budgets import Measured
from gateway.plan.schedule import schedule
from gateway.plan.schema.pipeline import Pipeline


def scheduled(budget_ms, *stages, **more):
    stages = [{"name": f"s{position}", "upstream": "u"} | stage for position, stage in enumerate(stages)]
    return schedule(Pipeline(budget_ms=budget_ms, stages=stages, **more))


def test_stages_side_by_side_count_as_their_longest_chain():
    times = scheduled(
        1000,
        {"budget_ms": 300, "max_ms": 1000},
        {"budget_ms": 250},
        {"budget_ms": 150},
        {"budget_ms": 300, "max_ms": 1000, "after": "s0"},
        {"budget_ms": 100, "after": ["s2", "s3"], "upstream": None},
    )
    assert (times.longest_chain, times.buffer_ms) == (["s0", "s1", "s2", "s4"], 200)
    assert (times.stages["s0"].allowance_ms(1000), times.stages["s3"].allowance_ms(600)) == (500, 500)
    assert [name for name, time in times.stages.items() if time.is_last] == ["s2", "s3", "s4"]


def test_borrow_lends_all_that_is_spare_unless_a_stage_has_its_own_maximum():
    times = scheduled(1000, {"budget_ms": 100, "max_ms": 150}, {"budget_ms": 500}, borrow=True)
    assert [time.allowance_ms(1000) for time in times.stages.values()] == [150, 1000]


def test_a_late_optional_stage_gives_way_and_nothing_is_kept_for_it():
    times = scheduled(1000, {"budget_ms": 300}, {"budget_ms": 300, "optional": True}, {"budget_ms": 300})
    assert (times.stages["s0"].allowance_ms(600), times.stages["s1"].allowance_ms(300)) == (300, 0)


STAGES = st.lists(
    st.builds(
        lambda budget, least, optional: {"budget_ms": budget, "min_ms": min(least, budget), "optional": optional},
        st.integers(1, 500),
        st.integers(1, 500),
        st.booleans(),
    ),
    min_size=1,
    max_size=6,
)


@given(STAGES, st.floats(1, 4000), st.booleans())
def test_stages_that_each_use_all_they_get_never_overrun_and_never_starve_one_that_is_needed(stages, left, borrow):
    for time in scheduled(4000, *stages, borrow=borrow).stages.values():
        allowance = time.allowance_ms(left)
        assert allowance <= min(left, time.max_ms) + 1e-9 and (allowance > 0 or time.optional)
        left -= allowance


MIXED = st.lists(
    st.tuples(
        st.sampled_from([{}, {}, {"budget_ms": 100}, {"min_ms": 150}, {"max_ms": 50}, {"optional": True}]),
        st.sets(st.integers(0, 5)),
        st.builds(Measured, st.floats(0, 5000), st.floats(0, 5000), st.floats(0, 1), st.booleans(), st.floats(0, 1)),
    ),
    min_size=1,
    max_size=6,
)


@given(MIXED)
def test_whatever_is_measured_auto_budgets_fit_every_chain_and_keep_their_limits(drawn):
    stages = [
        {"name": f"s{position}", "upstream": "u", "after": [f"s{n}" for n in after if n < position], **keys}
        for position, (keys, after, _) in enumerate(drawn)
    ]
    measured = {stage["name"]: each for stage, (*_, each) in zip(stages, drawn, strict=True)}
    times = schedule(Pipeline(budget_ms=1000, stages=stages), {}, measured)
    assert times.buffer_ms >= 0
    for stage, time in zip(stages, times.stages.values(), strict=True):
        assert stage.get("min_ms", 1) <= time.budget_ms <= time.unlinked_ms <= stage.get("max_ms", 1000 + 1e-6)
        assert time.before_ms + time.unlinked_ms <= 1000 + 1e-6
