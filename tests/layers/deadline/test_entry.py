"""The entry route, baggage and `correlate`."""

import asyncio

import pytest
from opentelemetry import baggage
from opentelemetry.baggage.propagation import W3CBaggagePropagator
from pytest import approx

from gateway.core import now
from tests.support.rig import Rig, five_stages, one_stage
from tests.support.traffic import by_host
from tests.support.upstreams import answers, hangs, streams
from tests.support.virtual_time import EPOCH, pause

pytestmark = pytest.mark.usefixtures("virtual_dates")

ENTRY = "/chat/entry/ask"


def fronted(application, **pipeline):
    plan = five_stages(entry="app", **pipeline)
    plan["upstreams"]["app"] = {"kind": "http", "urls": ["http://app"]}
    return Rig(plan, by_host(app=application, u=answers(after=10)))


def dawdling(gateway, header, wait_ms=1000):
    """An application that passes on only this header, to the gateway that `gateway()` gives."""

    async def application(seen):
        await pause(wait_ms)
        await gateway().call("/chat/generation/x", headers={header: seen.header(header)})
        await pause(5)
        seen.send({})

    return application


def members(seen):
    """As OpenTelemetry reads them."""
    return dict(baggage.get_all(W3CBaggagePropagator().extract({"baggage": seen.header("baggage")})))


def traceparent(trace="a", span="1"):
    return {"traceparent": f"00-{trace * 32}-{span * 16}-01"}


@pytest.mark.parametrize("header", ["baggage", "x-budget-id"])
@pytest.mark.parametrize("is_elsewhere", [False, True])
async def test_the_applications_own_time_counts_on_any_gateway_and_the_run_is_logged_once(header, is_elsewhere):
    other = fronted(hangs)
    front = fronted(dawdling(lambda: other if is_elsewhere else front, header))
    got = await front.call(ENTRY)
    await pause(1)
    (run,) = front.log.of("run")
    await pause(60_000)
    stage = (other if is_elsewhere else front).log.of("call")[0]
    assert (stage["remaining_in_ms"], stage["allowance_ms"]) == (approx(1950, abs=1), approx(1830, abs=1))
    assert stage["budget_id"] == run["budget_id"] == got.header("x-budget-id") and front.seen[0].told_ms == approx(2950)
    assert (run["elapsed_ms"], run["on_time"], run["result"]) == (approx(1015), True, "whole")
    assert is_elsewhere or (run["application_ms"], run["calls"]) == (approx(1005), 1)
    assert (front.metric("runs_total"), other.metric("runs_total"), len(front.log.of("run"))) == (1, 0, 1)
    assert front.metric("pipeline_duration_seconds_sum") == approx(1.015)
    assert front.metric("stage_duration_seconds_count", stage="entry") == 0


async def test_the_application_is_held_to_the_budget():
    rig = fronted(hangs)
    got = await rig.call(ENTRY)
    await pause(1)
    assert (got.status, got.took, bool(rig.seen[0].aborted_at)) == (504, approx(2996), True)
    assert rig.log.of("run")[0]["result"] == "failed" and rig.metric("runs_missed_total") == 1


async def test_in_observe_mode_it_is_only_measured():
    rig = fronted(answers(after=5000), mode="observe")
    assert (await rig.call(ENTRY)).status == 200 and rig.last_line["would"] == "timeout"
    await pause(1)
    assert not rig.log.of("run")[0]["on_time"] and "budget.deadline" in members(rig.seen[0])


async def test_it_may_stream_on_if_a_stage_may():
    plan = five_stages(entry="u")
    plan["pipelines"]["chat"]["stages"][2]["until"] = "first_token"
    rig = Rig(plan, streams(*"abcdef", gap=1000))
    got = await rig.call(ENTRY)
    await pause(1)
    assert (got.whole, got.took, rig.log.of("run")[0]["elapsed_ms"]) == (True, approx(6000), approx(1000))


async def test_other_members_stay_and_ours_come_first():
    rig = fronted(answers())
    await rig.call(ENTRY, headers={"baggage": "user=7;public, plan=a%20b"})
    assert rig.seen[0].header("baggage").endswith(",user=7;public,plan=a%20b")
    assert int(members(rig.seen[0])["budget.deadline"]) == approx((EPOCH + rig.seen[0].at + 2.95) * 1000, abs=1)


@pytest.mark.parametrize(
    "sent",
    [
        {"x-remaining-budget-ms": 9000, "x-budget-id": "other"},
        {"baggage": "budget.id=other,budget.deadline=99999999999999,budget.priority=high"},
        {"baggage": "budget%2Eid=other, Budget.ID = other,budget.deadline=soon"},
        {"baggage": ",".join(f"k{number}=v" for number in range(500))},
        {"baggage": ",".join(f"k{number}={'v' * 2000}" for number in range(9))},
    ],
)
async def test_an_outsider_cannot_have_more_time_or_another_run(sent):
    rig = fronted(answers())
    got = await rig.call(ENTRY, headers=sent)
    own = {key: value for key, value in members(rig.seen[0]).items() if key.lower().startswith("budget")}
    assert list(own) == ["budget.id", "budget.deadline"] and rig.seen[0].told_ms == approx(2950)
    assert own["budget.id"] == rig.seen[0].header("x-budget-id") == got.header("x-budget-id") != "other"


async def test_an_outsider_can_ask_for_less_time_and_a_lower_priority_for_the_whole_run():
    plan = five_stages(entry="app")
    plan["upstreams"] = {name: {"kind": "http", "urls": [name], "max_concurrency": 9} for name in ("app", "u")}
    rig = Rig(plan, by_host(app=dawdling(lambda: rig, "baggage", 100), u=answers()))
    await rig.call(ENTRY, left=1000, headers={"x-budget-priority": "low"})
    stage = rig.log.of("call")[0]
    assert (stage["remaining_in_ms"], stage["priority"]) == (approx(880, abs=1), "low")


@pytest.mark.parametrize(
    ("member", "remaining_ms"), [("{soon}", 1400), ("{soon}.5;x=y", 1400.5), ("0", 0), ("9e99", 3000), ("nan", None)]
)
async def test_a_deadline_in_baggage_counts_and_one_that_cannot_be_read_does_not(member, remaining_ms):
    rig, soon = Rig(five_stages(), answers()), int((EPOCH + now()) * 1000) + 1400
    await rig.call("/chat/generation/x", headers={"baggage": f"a=b, budget.deadline = {member.format(soon=soon)}"})
    assert rig.last_line["remaining_in_ms"] == approx(2770 if remaining_ms is None else remaining_ms, abs=0.01)


@pytest.mark.parametrize("run_id", ["a%0D%0Ax-evil:%201", "x" * 300, "%FF%FE"])
async def test_any_id_in_baggage_links_calls_and_is_safe_in_a_header(run_id):
    rig, sent = Rig(five_stages(), answers()), {"baggage": f"budget.id={run_id}"}
    first = await rig.call("/chat/intent/x", headers=sent)
    await pause(1000)
    await rig.call("/chat/generation/x", headers=sent)
    shown = first.header("x-budget-id")
    assert rig.last_line["remaining_in_ms"] == approx(2000) and shown.isprintable() and len(shown) <= 200


@pytest.mark.parametrize(
    ("correlate", "first", "second", "is_linked"),
    [
        ("traceparent", traceparent(), traceparent(span="2"), True),
        (None, traceparent(), traceparent(span="2"), False),
        ("traceparent", traceparent("0"), traceparent("0"), False),
        ("traceparent", {"traceparent": "nonsense"}, {"traceparent": "nonsense"}, False),
        ("X-Request-Id", {"x-request-id": "r"}, {"x-request-id": "r"}, True),
        ("X-Request-Id", {"x-request-id": "r"}, {"x-request-id": "r", "x-budget-id": "own"}, False),
    ],
)
async def test_correlate_links_calls(correlate, first, second, is_linked):
    rig = Rig(five_stages(correlate=correlate), answers())
    await rig.call("/chat/intent/x", headers=first)
    await pause(1000)
    await rig.call("/chat/generation/x", headers=second)
    assert (rig.last_line["remaining_in_ms"] == approx(2000)) is is_linked


@pytest.mark.parametrize(("header", "runs", "remaining_ms"), [("x-session", 2, 3000), ("x-budget-id", 1, 2000)])
async def test_only_a_correlated_id_starts_a_new_run_and_only_after_the_last_stage(header, runs, remaining_ms):
    rig = Rig(five_stages(correlate="x-session"), answers())
    for stage in ("intent", "intent", "extraction", "safety", "intent"):
        await rig.call(f"/chat/{stage}/x", headers={header: "s"})
        await pause(250)
    await pause(60_000)
    assert [line["remaining_in_ms"] for line in rig.log.of("call")] == approx([3000, 2750, 2500, 2250, remaining_ms])
    assert len(rig.log.of("run")) == runs


@pytest.mark.parametrize("sent", [{"x-request-id": "r"}, traceparent()])
async def test_behind_the_entry_a_correlated_id_is_kept_unless_its_run_is_under_way(sent):
    ((header, value),) = sent.items()
    rig = fronted(dawdling(lambda: rig, header), correlate=header)

    async def enter(after_ms, left=None):
        await pause(after_ms)
        return await rig.call(ENTRY, headers=sent, left=left)

    await asyncio.gather(enter(0), enter(500, left=1500), enter(2000))
    await pause(60_000)
    seen = [each.header(header) for each in rig.seen if "app" in each.url]
    assert [each == value for each in seen] == [True, False, True] and len(rig.log.of("run")) == 3
    remaining_ms = [line["remaining_in_ms"] for line in rig.log.of("call") if line["stage"] == "generation"]
    assert remaining_ms == approx([1950, 470, 1950], abs=1)


async def test_an_outsider_who_allows_too_little_time_spends_none_of_the_error_budget():
    rig = fronted(hangs)
    assert [(await rig.call(ENTRY, left=left)).status for left in (0, 100)] == [504, 504]
    await pause(1)
    assert (rig.metric("runs_total"), rig.metric("runs_missed_total")) == (2, 0)


@pytest.mark.parametrize(
    ("location", "prefix", "expected"),
    [
        ("http://app/ask?q=1", None, "/chat/entry/ask?q=1"),
        ("https://app/chat/entry/ask", None, "/chat/entry/ask"),
        ("http://app//ask", "/", "/ask"),
        ("http://app/ask", "//elsewhere", "/ask"),
        ("https://login.example.com/", None, "https://login.example.com/"),
    ],
)
async def test_the_application_learns_its_public_address_and_its_redirects_stay_on_it(location, prefix, expected):
    async def application(seen):
        seen.send(b"", 307, location=location)

    rig, sent = fronted(application), {"host": "chat.example.com", "x-forwarded-for": "10.0.0.1"}
    assert (await rig.call(ENTRY, headers=sent | {"x-forwarded-prefix": prefix})).header("location") == expected
    told = [rig.seen[0].header(f"x-forwarded-{name}") for name in ("host", "proto", "for", "prefix")]
    assert told == ["chat.example.com", "http", "10.0.0.1, 127.0.0.1", prefix or "/chat/entry"]


@pytest.mark.parametrize(
    ("peer", "trusted", "is_believed"),
    [
        ("::1", None, True),
        ("10.1.2.3", None, False),
        ("::ffff:10.1.2.3", "10.0.0.0/8, fd00::/8", True),
        ("127.0.0.1", ["10.0.0.1"], False),
    ],
)
async def test_only_a_trusted_proxy_may_say_where_a_user_comes_from(peer, trusted, is_believed):
    plan = one_stage("http", 100, pipeline={"entry": "u"}) | {"trusted_proxies": trusted}
    names = "x-forwarded-for", "x-forwarded-host", "x-forwarded-user", "x_forwarded_for", "forwarded", "x-real-ip"
    rig = Rig(plan, answers())
    rig.peer = peer
    await rig.call("/p/entry/x", headers=dict.fromkeys(names, "claimed") | {"host": "gateway"})
    told = [rig.seen[0].header(name) for name in names]
    assert told == ([f"claimed, {peer}", *["claimed"] * 5] if is_believed else [peer, "gateway", *[None] * 4])


async def test_a_service_that_is_a_stage_may_be_called_twice_although_baggage_reaches_its_own_pipeline():
    async def application(seen):
        for _ in range(2):
            await rig.call("/inner/s/x", headers={"baggage": seen.header("baggage")})
            await pause(500)
        seen.send({})

    plan = five_stages(entry="app")
    plan["upstreams"]["app"] = {"kind": "http", "urls": ["http://app"]}
    plan["pipelines"]["inner"] = {"budget_ms": 100, "stages": [{"name": "s", "upstream": "u", "budget_ms": 100}]}
    rig = Rig(plan, by_host(app=application, u=answers()))
    await rig.call(ENTRY)
    assert [line["status"] for line in rig.log.of("call")] == [200] * 3
