from gateway.protocols.generation.quirks import CLOSING_WAIT_S, Quirks


def test_streams_that_fail_together_suspend_an_edit_only_briefly():
    quirks = Quirks()
    for at in (0, 0.1, 0.2):
        quirks.assembling.saw_failure(at)
    assert not quirks.assembling.is_over(29) and quirks.assembling.is_over(31)


def test_a_server_that_writes_after_a_finish_reason_always_gets_the_full_wait():
    quirks = Quirks()
    quirks.saw_no_close(0, CLOSING_WAIT_S)
    assert quirks.closing_wait_s(1, 10) < CLOSING_WAIT_S
    quirks.finishes_early = True
    assert quirks.closing_wait_s(1, 10) == CLOSING_WAIT_S


def test_closing_markers_hours_apart_are_not_taken_for_a_template():
    quirks = Quirks()
    for at in (0, 7200):
        quirks.saw_start(at, "", in_thought=True)
    assert not quirks.starts_in_thought(7201, "")
