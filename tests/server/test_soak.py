"""A few seconds of the soak in benchmarks/."""

import asyncio

import pytest

from benchmarks import mischief, soak
from tests.support.loopback import running
from tests.support.upstreams import hangs


@pytest.mark.sockets
async def test_after_every_kind_of_mischief_nothing_is_held_and_each_call_is_counted_once():
    upstream = mischief.Upstream(1)
    upstream.fault_share = 0.25
    async with (
        await upstream.listen() as server,
        running(mischief.plan(server.sockets[0].getsockname()[1]), hangs) as up,
    ):
        callers = mischief.Callers(2, int(up.url.rpartition(":")[2]))
        await asyncio.gather(*(callers.run(f"run-{number}") for number in range(80)))
        # A call whose caller left at once may not even have been read yet.
        while len(up.log.of("call")) < callers.calls.total() or soak.still_held(await soak.figures_of(up.admin_url)):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        assert soak.miscounts(callers.calls, await soak.figures_of(up.admin_url), up.log.raw) == []
        assert len(upstream.faults) > 8 and len(callers.manners) == 5
        server.close()
