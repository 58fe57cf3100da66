import gzip

import pytest

from gateway.lab.http_client import HttpClient
from gateway.lab.load.caller import Caller
from gateway.plan.schema.plan import Plan
from tests.support.loopback import running
from tests.support.rig import one_stage


@pytest.mark.sockets
@pytest.mark.parametrize(("size", "kept"), [(100, 100), (20 << 20, 8 << 20)])
async def test_the_load_generator_decompresses_an_answer_up_to_the_size_that_it_keeps(size, kept):
    async def zipped(peer):
        peer.send(gzip.compress(b"x" * size), fields=[("content-encoding", "gzip")])

    plan = Plan.model_validate(planned := one_stage("http", 30_000))
    async with running(planned, zipped) as up:
        with HttpClient() as client:
            caller = Caller(plan, "p", plan.pipelines["p"].stages[0], up.url)
            got = await caller.call(client, "GET", "/x", {}, b"", lambda: None)
    assert (got.status, len(got.body), got.body[:3]) == (200, kept, b"xxx")
