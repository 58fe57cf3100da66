from random import Random

from gateway.core import Replica
from gateway.layers.routing.peak_ewma import PeakEwma
from gateway.upstreams.health_signal import HealthSignal
from gateway.upstreams.membership import Membership


def pair():
    a, b = Replica("u", "http://a"), Replica("u", "http://b")
    return a, b, Membership([a, b], 0, Random(1))


def test_an_unmeasured_replica_gets_one_call_at_a_time():
    known, new, members = pair()
    balancer = PeakEwma(members)
    balancer.speed_of(known).wait.add(0, 0.1)
    for in_flight, expected in ((0, new), (1, known)):
        new.in_flight = in_flight
        assert balancer.among({known: 0, new: 0}, 0, generates=False, prompt=b"")[0] is expected


def test_a_warm_prefix_does_not_hold_calls_on_a_much_slower_replica():
    warm, quick, members = pair()
    balancer, prompt = PeakEwma(members), b"x" * 4096
    balancer.among({warm: 0}, 0, generates=True, prompt=prompt)
    balancer.speed_of(warm).wait.add(0, 0.5)
    balancer.speed_of(quick).wait.add(0, 0.1)
    assert balancer.among({warm: 0, quick: 0}, 0, generates=True, prompt=prompt)[0] is quick


def test_a_replica_that_passed_its_probation_is_next_ejected_for_the_shortest_time():
    replica, _, members = pair()
    for at in (0, 100):
        while not members.report(replica, HealthSignal.FAILED, at):
            pass
        assert members.states[replica].backoff.until <= at + 6
        members.admit(replica, at + 6)
        for _ in range(3):
            members.report(replica, HealthSignal.GOOD, at + 7)
