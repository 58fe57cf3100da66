from gateway.core.bodies.body import MAX_PARSED_BYTES
from gateway.layers.batching.batch_concurrency import BatchConcurrency, Sent
from gateway.layers.batching.batch_policy import BatchPolicy


def test_only_three_refusals_in_a_row_lower_the_size():
    policy = BatchPolicy(0.005, 32)
    for at in (0, 20, 40):
        policy.saw_answer(at, 8, 100)
        policy.saw_answer(at + 11, 4, 100)
        policy.saw_too_large(at + 11, 8, 4)
        assert policy.most_inputs(at + 11) == 32
    for _ in range(2):
        policy.saw_too_large(52, 8, 4)
    assert policy.most_inputs(52) == 4


def test_a_batch_stays_small_enough_for_its_answer_to_be_parsed():
    policy = BatchPolicy(0.005, 32)
    policy.saw_answer(0, 1, MAX_PARSED_BYTES // 4)
    assert policy.most_inputs(0) == 4


def test_errors_at_a_size_that_has_just_been_answered_are_not_taken_for_a_limit():
    policy = BatchPolicy(0.005, 32)
    policy.saw_answer(0, 16, 100)
    for _ in range(5):
        policy.saw_too_large(1, 8, 4)
    assert policy.most_inputs(1) == 32


def wide():
    """A server that has answered single inputs in 20 ms, with nine batches ahead."""
    concurrency = BatchConcurrency()
    for at in range(10):
        concurrency.saw_answer(Sent("kind", 1, 9, at), 0.02)
    return concurrency


def test_a_timeout_halves_the_limit_unless_a_later_batch_overtook_it():
    concurrency = wide()
    concurrency.saw_timeout(Sent("kind", 1, 9, 5), 1.0)
    assert concurrency.value >= 27
    concurrency = wide()
    for at in (10, 11):
        concurrency.saw_timeout(Sent("kind", 1, 9, at), 1.0)
    assert concurrency.value <= 7


def test_a_lone_slow_batch_does_not_hold_the_next_ones_back():
    concurrency = wide()
    concurrency.saw_answer(Sent("kind", 1, 9, 10), 1.0)
    concurrency.in_flight = 9
    assert not concurrency.is_reached


def test_a_first_large_batch_that_waited_does_not_raise_the_limit():
    concurrency = BatchConcurrency()
    concurrency.saw_answer(Sent("kind", 1, 0, 0), 0.1)
    concurrency.saw_answer(Sent("kind", 16, 3, 1), 0.4)
    assert concurrency.value < 9


def test_the_limit_does_not_grow_while_it_is_unused():
    concurrency = BatchConcurrency()
    for at in range(1000):
        concurrency.saw_answer(Sent("kind", 1, 0, at), 0.02)
    assert concurrency.value == 2


def test_an_old_large_batch_does_not_make_a_server_that_has_slowed_look_queued():
    concurrency = wide()
    concurrency.saw_answer(Sent("kind", 16, 0, 10), 0.03)
    for at in range(11, 40):
        concurrency.saw_answer(Sent("kind", 1, 0, at), 0.2)
    for at in range(40, 50):
        concurrency.saw_answer(Sent("kind", 1, 3, at), 0.2)
    concurrency.in_flight = 3
    assert not concurrency.is_reached
