from gateway.forecast.pace import MAX_MODELS, Pace, Paces
from gateway.forecast.samples import MEMORY_S, Workload
from gateway.plan.compile import Guess

ALONE, CROWDED = Workload(1, 100), Workload(16, 100)


def test_a_first_sample_replaces_the_guess():
    pace, guess = Pace(), Guess(s_per_token=0.1)
    assert pace.generous_cap(0, 1.0, ALONE, guess) == 12
    pace.saw_tokens(0, ALONE, 0.01)
    assert pace.generous_cap(0, 1.0, ALONE, guess) == 124


def test_the_steadier_the_pace_the_closer_the_cap():
    caps = []
    for samples in ([0.01] * 3, [0.01, 0.0105, 0.01], [0.01, 0.05, 0.01]):
        pace = Pace()
        for s_per_token in samples:
            pace.saw_tokens(0, ALONE, s_per_token)
        caps.append(pace.generous_cap(0, 0.999, ALONE, Guess()))
    assert caps == [104, 109, 124]


def test_load_is_compared_with_like_load():
    pace = Pace()
    pace.saw_tokens(0, ALONE, 0.01)
    pace.saw_tokens(0, CROWDED, 0.05)
    assert [pace.generous_cap(1, 1.0, work, Guess()) for work in (ALONE, CROWDED)] == [124, 26]


def test_a_slow_spell_is_forgotten():
    pace = Pace()
    pace.saw_tokens(0, ALONE, 0.5)
    assert pace.generous_cap(MEMORY_S + 1, 1.0, ALONE, Guess()) is None


def test_with_no_cut_to_rely_on_the_cap_follows_the_slow_answers():
    pace = Pace()
    for s_per_token in (0.01, 0.01, 0.03):
        pace.saw_tokens(0, ALONE, s_per_token)
    assert (pace.generous_cap(1, 1.0, ALONE, Guess()), pace.cautious_cap(1, 1.0, ALONE, Guess())) == (124, 30)


def test_callers_cannot_grow_the_table_of_models():
    paces = Paces()
    for number in range(10 * MAX_MODELS):
        paces.of("kept")
        paces.of(f"model-{number}")
    assert len(paces.by_model) == MAX_MODELS and "kept" in paces.by_model
