"""Named keys, and what is recorded of tenants."""

import hashlib
from pathlib import Path

import pytest

from gateway.analysis.report import of_pipelines
from gateway.plan.loading.load import load
from gateway.plan.problems import PlanError
from tests.support import logs
from tests.support.rig import Rig, five_stages, one_stage
from tests.support.upstreams import answers
from tests.support.virtual_time import pause

KEYS = {"search": {"key": "old-s,new-s", "pipelines": "p", "weight": 3}, "admin": "key-a"}


def rig_with(**auth):
    plan = one_stage("http", 100) | {"auth": {"keys": KEYS, **auth}}
    plan["pipelines"]["private"] = plan["pipelines"]["p"]
    return Rig(plan, answers())


@pytest.mark.parametrize(
    ("key", "pipeline", "status", "tenant"),
    [
        ("old-s", "p", 200, "search"),
        ("new-s", "p", 200, "search"),
        ("new-s", "private", 403, "search"),
        ("new-s", "privat", 403, "search"),
        ("key-a", "private", 200, "admin"),
        ("search", "p", 401, None),
    ],
)
async def test_a_key_calls_only_its_pipelines_and_the_log_names_it(key, pipeline, status, tenant):
    got = await (rig := rig_with()).call(f"/{pipeline}/s/x", headers={"x-gateway-key": key})
    await pause(1)
    (line,) = rig.log.of("call") + rig.log.of("unrouted")
    assert (got.status, line.get("tenant"), bool(rig.seen)) == (status, tenant, status == 200)
    assert b"private" not in got.body


@pytest.mark.parametrize("header", [("authorization", "Bearer key-a"), ("x-api-key", "key-a"), ("api-key", "key-a")])
async def test_an_sdks_api_key_counts_only_if_the_plan_says_so_and_is_not_forwarded(header):
    assert (await rig_with().call("/p/s/x", headers=[header])).status == 401
    rig = rig_with(api_key=True)
    assert (await rig.call("/p/s/x", headers=[header])).status == 200
    assert (await rig.call("/p/s/x", headers=[header, ("x-gateway-key", "new-s")])).status == 200
    assert (await rig.call("/p/s/x", headers=[(header[0], "wrong")])).status == 401
    assert len(rig.seen) == 2 and "key-a" not in str([seen.request.headers for seen in rig.seen])


async def test_the_upstreams_own_key_still_passes_beside_the_gateways():
    rig = rig_with(api_key=True)
    await rig.call("/p/s/x", headers={"x-gateway-key": "key-a", "authorization": "Bearer theirs"})
    assert rig.seen[0].header("authorization") == "Bearer theirs"


async def test_teams_share_no_cached_answer_however_their_keys_come():
    plan = one_stage("http", 100, cache={"ttl_s": 60}) | {"auth": {"keys": KEYS, "api_key": True}}
    rig = Rig(plan, answers())
    keys = ("key-a", "new-s", "key-a")
    got = [await rig.call("/p/s/x", method="GET", headers={"authorization": f"Bearer {key}"}) for key in keys]
    assert [each.outcome for each in got] == ["ok", "ok", "cached"]


async def test_a_header_is_kept_only_as_a_digest_and_its_runs_other_calls_share_it():
    rig = Rig(five_stages(tenant="Authorization"), answers())
    await rig.call("/chat/intent/x", run="r", headers={"authorization": "Bearer secret"})
    await rig.call("/chat/extraction/x", run="r")
    await pause(5000)
    digest = "sha256:" + hashlib.sha256(b"Bearer secret").hexdigest()[:16]
    assert [line["tenant"] for line in rig.log.of("call") + rig.log.of("run")] == [digest] * 3
    assert rig.metric("tenant_runs_total", tenant="(other)", answered_on_time="true", result="whole") == 1
    assert not any(b"secret" in line for line in rig.log.raw)


async def test_shares_by_tenant_are_on_the_page_in_the_report_and_in_the_metrics():
    async def handler(seen):
        await answers(status=seen.json["status"])(seen)

    rig = Rig(one_stage("http", 100) | {"auth": {"keys": KEYS}}, handler)
    for key, status in (("key-a", 200), ("key-a", 500), ("key-a", 200), ("new-s", 200)):
        await rig.call("/p/s/x", {"status": status}, headers={"x-gateway-key": key})
    await pause(1)
    assert rig.recorder.tenants["p"].figures()[0]["calls"] == {"count": 3, "on_time": 2, "whole": 2}
    reported = of_pipelines(logs.summary(rig.log.of("call")), None)["p"]["tenants"]
    assert [tuple(each.values()) for each in reported] == [("admin", 3, 2, 2), ("search", 1, 1, 1)]
    assert rig.metric("tenant_answers_total", tenant="admin", result="failed") == 1


async def test_any_number_of_tenants_takes_bounded_room():
    rig = Rig(one_stage("http", 100, upstream={"max_concurrency": 2}, pipeline={"tenant": "x-user"}), answers())
    for number in range(1200):
        await rig.call("/p/s/x", headers={"x-user": number})
    await pause(1)
    rows = rig.recorder.tenants["p"].figures()
    assert (len(rows), rows[-1]["name"], sum(row["calls"]["count"] for row in rows)) == (21, "(other)", 1200)
    assert len(logs.summary(rig.log.of("call")).pipelines["p"].tenants) == 1001
    families = rig.recorder.metrics.registry.collect()
    assert {each.labels.get("tenant") for family in families for each in family.samples} == {None, "(other)"}


def read(keys, **options):
    pipelines = "pipelines: {chat: {budget_ms: 10, stages: [{name: s, upstream: u, budget_ms: 5}]}}"
    text = f"auth: {{keys: {keys}}}\nupstreams: {{u: {{kind: http, urls: 'http://u'}}}}\n{pipelines}"
    return load(Path("plan.yaml"), {}, text=text, **options)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("{a: {key: hush, pipelines: [chatt]}}", "Did you mean 'chat'"),
        ("{a: {key: hush, pipelines: }}", "`pipelines` is empty"),
        ("{a: {key: hush, weight: 0}}", "out of range"),
        ("{a: {key: hush, wieght: 2}}", "Did you mean 'weight'"),
        ("{a: hush, b: hush}", "same key"),
        ("{a: ''}", "holds no key"),
        ("{hush/hush: a}", "not valid"),
        ("{}", "holds no key"),
    ],
)
def test_a_mistake_among_named_keys_is_named_and_no_key_is(keys, words):
    with pytest.raises(PlanError, match=words) as raised:
        read(keys)
    assert "hush" not in str(raised.value)


def test_a_command_that_needs_no_secrets_reads_a_plan_without_them():
    assert list(read("{a: '${A}', b: '${B}'}", needs_secrets=False).plan.auth.teams) == ["a", "b"]
