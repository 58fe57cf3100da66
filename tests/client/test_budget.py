import asyncio
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from gateway.client import BudgetMiddleware, attach, budget, carry, current, headers, remaining_ms

VIA = {"via": "1.1 latency-budget-gateway"}


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(current, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_it_imports_only_the_standard_library():
    program = "import sys; old = {*sys.modules}; import gateway.client; print(*{*sys.modules} - old)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    others = {name for name in loaded if name.partition(".")[0] not in sys.stdlib_module_names}
    assert {name for name in others if not name.startswith("gateway.client")} == {"gateway"} and "asyncio" not in loaded


def test_time_runs_down_to_zero_and_outside_there_is_no_limit(clock):
    with budget(3000) as run:
        clock.now += 1
        stamped = {"X-Budget-Id": run.id, "X-Remaining-Budget-Ms": "2000.0", "X-Budget-Age-Ms": "1000.0"}
        assert (remaining_ms(), headers()) == (2000, stamped)
        clock.now += 5
        assert remaining_ms() == 0
    assert (remaining_ms(), headers()) == (math.inf, {})


def test_an_inner_budget_never_extends_and_never_starts_the_outer_run_short(clock):
    with budget(3000, priority="low") as outer:
        with budget(500) as early:
            assert (remaining_ms(), headers()["X-Budget-Priority"]) == (500, "low") and early.id != outer.id
        headers()
        with budget(500) as later, budget(9000, priority="high") as longer:
            assert (remaining_ms(), later.id, longer.id, longer.priority) == (500, outer.id, outer.id, "low")
        assert remaining_ms() == 3000


async def test_each_task_has_its_own(clock):
    async def left(ms):
        with budget(ms):
            await asyncio.sleep(1)
            return remaining_ms()

    assert await asyncio.gather(left(1000), left(2000)) == [1000, 2000]


def test_carry_takes_it_into_threads_and_leaves_none_there(clock):
    with ThreadPoolExecutor(4) as pool, budget(3000):
        assert list(pool.map(carry(lambda _: remaining_ms()), range(8))) == [3000] * 8
        assert pool.submit(remaining_ms).result() == math.inf


@pytest.mark.parametrize(
    ("ms", "options"), [("3000", {}), (math.nan, {}), (1, {"run_id": "a\r\nb"}), (1, {"priority": "urgent"})]
)
def test_a_bad_argument_is_named(ms, options):
    with pytest.raises((TypeError, ValueError), match=", not "), budget(ms, **options):
        pass


def test_an_unknown_client_is_refused_with_what_to_do():
    with pytest.raises(TypeError, match=r"does not know builtins\.dict.*headers\(\)"):
        attach({})


@pytest.mark.parametrize(
    ("sent", "options", "left_ms", "keeps_id"),
    [
        ({"x-remaining-budget-ms": "500"}, {}, 500, True),
        ({"x-remaining-budget-ms": "9000"}, {"ms": 2000}, 2000, True),
        ({"x-remaining-budget-ms": "soon"}, {"ms": 2000}, 2000, True),
        ({"x-remaining-budget-ms": "-5"}, {}, 0, True),
        ({}, {"trust_ids": False}, math.inf, False),
        (VIA, {}, math.inf, False),
        (VIA | {"x-budget-entry": "chat"}, {}, math.inf, True),
    ],
)
async def test_the_middleware_opens_the_incoming_budget(clock, sent, options, left_ms, keeps_id):
    seen = []

    async def application(*_):
        seen.append((remaining_ms(), headers()["X-Budget-Id"] == "r"))

    fields = [(name.encode(), value.encode()) for name, value in (sent | {"x-budget-id": "r"}).items()]
    await BudgetMiddleware(application, **options)({"type": "http", "headers": fields}, None, None)
    assert seen == [(left_ms, keeps_id)]
