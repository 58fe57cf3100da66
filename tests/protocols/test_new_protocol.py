"""The worked example of docs/architecture.md: a protocol that the layers have never heard of."""

import pytest

from gateway.core import Classification, Reply, Request
from gateway.protocols import PROTOCOLS
from gateway.protocols.http.protocol import HttpProtocol, Role
from tests.support.rig import Rig, one_stage
from tests.support.upstreams import answers


class Classifier(HttpProtocol):
    health_path = "/ready"

    def role(self, method: str, route: str) -> Role:
        return Role.STAGE if route == "/classify" else Role.OPERATOR

    def is_repeatable(self, request: Request) -> bool:
        return True

    def classify(self, request: Request, reply: Reply) -> Classification:
        return Classification.OVERLOADED if reply.status == 409 else super().classify(request, reply)


@pytest.fixture(autouse=True)
def _with_the_protocol(monkeypatch):
    monkeypatch.setitem(PROTOCOLS, "http", Classifier())


async def test_its_busy_status_is_retried():
    statuses = iter([409, 200])
    rig = Rig(one_stage("http", 500, retry=True), lambda seen: answers(status=next(statuses))(seen))
    assert (await rig.call("/p/s/classify", {})).status == 200


async def test_its_busy_status_opens_the_breaker():
    rig = Rig(one_stage("http", 500), answers(status=409))
    statuses = [(await rig.call("/p/s/classify", {})).status for _ in range(30)]
    assert (statuses[0], statuses[-1]) == (409, 503)


async def test_its_other_routes_are_refused():
    rig = Rig(one_stage("http", 500), answers())
    assert (await rig.call("/p/s/reload", {})).status == 403 and not rig.seen
