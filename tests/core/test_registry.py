from gateway.core.registry import Owner, Registry


def test_state_is_found_by_its_key_whatever_the_order_of_asking():
    first, a, b = Registry(), Owner("p", "a"), Owner("p", "b")
    of_a, of_b = first.get("window", a, list), first.get("window", b, list)
    second = Registry(first)
    assert second.get("window", b, list) is of_b and second.get("window", a, list) is of_a is not of_b
    assert second.all("window") == [(b, of_b), (a, of_a)]


def test_state_starts_afresh_when_its_settings_change_or_a_plan_has_gone_without_it():
    first = Registry()
    state = first.get("window", Owner(), list, resets_on=1)
    second = Registry(first)
    assert second.get("window", Owner(), list, resets_on=2) is not state
    second.commit()
    assert Registry(second).get("window", Owner(), list, resets_on=1) is not state


def test_changes_wait_for_the_commit_and_are_made_once():
    registry, made = Registry(), []
    registry.on_commit(lambda: made.append(1))
    assert made == []
    registry.commit(), registry.commit()
    assert made == [1]
