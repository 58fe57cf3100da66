"""Runs `async def` tests: under virtual time, or on the real loop if they are marked `sockets`."""

import asyncio
import inspect
import time

import pytest
from hypothesis import HealthCheck, settings

from gateway.core.clock import new_event_loop
from tests.support.virtual_time import EPOCH, VirtualLoop

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=100, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def virtual_dates(monkeypatch):
    def unix_time(real=time.time):
        try:
            return EPOCH + asyncio.get_running_loop().time()
        except RuntimeError:
            return real()

    monkeypatch.setattr(time, "time", unix_time)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    test = pyfuncitem.obj
    if not inspect.iscoroutinefunction(test):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(test).parameters}
    is_real = pyfuncitem.get_closest_marker("sockets") is not None
    unhandled = []
    with asyncio.Runner(loop_factory=new_event_loop if is_real else VirtualLoop) as runner:
        runner.get_loop().set_exception_handler(lambda _, context: unhandled.append(context))
        runner.run(asyncio.wait_for(test(**arguments), 60 if is_real else None))
    assert not unhandled
    return True
