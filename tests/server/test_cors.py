import pytest

from gateway.plan.schema.plan import Plan
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import CHAT, STREAM, Llm, answers, hangs

SHOP = "https://shop.example"
PAGE = {"origin": SHOP, "x-gateway-key": "k"}
ASKS = {"origin": SHOP, "access-control-request-method": "POST", "access-control-request-headers": "x-gateway-key"}


def rig_for(handler, cors=None, **stage):
    return Rig(one_stage("openai", 600, **stage) | {"cors": cors or {"origins": SHOP}, "auth": {"keys": "k"}}, handler)


def cors_of(got):
    fields = [(name.decode(), value.decode()) for name, value in got.fields if name.startswith(b"access-control-")]
    assert len(dict(fields)) == len(fields), "a browser refuses a header that comes twice"
    return {name.removeprefix("access-control-"): value for name, value in fields}


async def with_its_own_cors(seen):
    seen.send({"ok": True}, access_control_allow_origin="*", access_control_expose_headers="x-own", vary="Origin")


@pytest.mark.parametrize("path", [GENERATE, "/p/typo/v1/chat/completions"])
async def test_a_preflight_needs_no_key_and_is_no_call(path):
    rig = rig_for(hangs)
    got = await rig.call(path, method="OPTIONS", headers=ASKS)
    allowed = {"allow-origin": SHOP, "allow-methods": "POST", "allow-headers": "x-gateway-key", "max-age": "600"}
    assert (got.status, cors_of(got), rig.seen, rig.log.raw) == (204, allowed, [], [])


async def test_every_answer_has_one_set_of_headers():
    rig, outcomes = rig_for(None, cache={"ttl_s": 60}, fallback=[{"static": {"text": "Sorry."}}]), []
    for rig.upstream.handler, path, body, headers in [
        (with_its_own_cors, "/p/s/v1/embeddings", {}, PAGE),
        (hangs, "/p/s/v1/embeddings", {}, PAGE),
        (hangs, "/p/s/v1/embeddings", {"input": "a"}, PAGE),
        (hangs, GENERATE, CHAT, PAGE),
        (Llm(), GENERATE, STREAM, PAGE),
        (hangs, "/p/typo/x", {}, PAGE),
        (hangs, GENERATE, CHAT, {"origin": SHOP}),
    ]:
        got = await rig.call(path, body, headers=headers)
        outcomes.append(got.outcome)
        assert cors_of(got)["allow-origin"] == SHOP and [v.lower() for k, v in got.fields if k == b"vary"] == [
            b"origin"
        ]
        exposed = set(cors_of(got)["expose-headers"].split(", "))
        assert {"x-budget-outcome", "x-budget-decisions", "x-budget-id", "x-remaining-budget-ms"} <= exposed
        assert ("x-own" in exposed) is (len(outcomes) <= 2)
    assert outcomes == ["ok", "cached", "timeout", "static", "ok", "rejected", "rejected"]


@pytest.mark.parametrize("origin", ["https://shop.example.evil.example", "http://shop.example", "null"])
async def test_another_origin_gets_none_not_even_the_upstreams(origin):
    rig = rig_for(with_its_own_cors)
    preflight = await rig.call(GENERATE, method="OPTIONS", headers=ASKS | {"origin": origin})
    got = await rig.call("/p/s/v1/embeddings", {}, headers=PAGE | {"origin": origin})
    assert (preflight.status, cors_of(preflight), got.status, cors_of(got)) == (403, {}, 200, {})


async def test_any_origin_or_cookies_can_be_allowed_but_not_both():
    anyone = await rig_for(answers(), {"origins": "*"}).call("/p/s/v1/embeddings", {}, headers=PAGE)
    cookies = await rig_for(answers(), {"origins": SHOP, "credentials": True}).call("/p/s/v1/x", {}, headers=PAGE)
    assert (cors_of(anyone)["allow-origin"], cors_of(cookies)["allow-credentials"]) == ("*", "true")
    with pytest.raises(ValueError, match="any site"):
        rig_for(hangs, {"origins": "*", "credentials": True})


@pytest.mark.parametrize(
    ("typed", "origins"),
    [
        (" HTTPS://Shop.Example:443/", [SHOP]),
        (f"{SHOP}, http://localhost:3000", [SHOP, "http://localhost:3000"]),
        (["https://bücher.example", "http://[::1]:80"], ["https://xn--bcher-kva.example", "http://[::1]"]),
    ],
)
def test_origins_are_read_as_a_browser_would_send_them(typed, origins):
    assert Plan.model_validate(one_stage("http", 1) | {"cors": {"origins": typed}}).cors.origins == origins


@pytest.mark.parametrize("typed", ["shop.example", f"{SHOP}/cart", "https://*.example", "", "null"])
def test_what_no_browser_would_send_is_refused(typed):
    with pytest.raises(ValueError, match="origins"):
        Plan.model_validate(one_stage("http", 1) | {"cors": {"origins": typed}})


@pytest.mark.parametrize("stage", ["s", "entry"])
async def test_without_cors_a_preflight_is_the_upstreams_to_answer_but_no_call_and_no_run(stage):
    rig = Rig(one_stage("http", 600, pipeline={"entry": "u"}), with_its_own_cors)
    got = await rig.call(f"/p/{stage}/x", method="OPTIONS", headers=ASKS, run="r")
    assert (cors_of(got)["allow-origin"], rig.log.of("call"), len(rig.stacks.runs["p"])) == ("*", [], 0)


async def test_a_model_server_is_not_asked_to_judge_an_origin_that_the_plan_allows():
    rig = rig_for(answers())
    for origin in (SHOP, "https://other.example"):
        await rig.call("/p/s/api/embed", {}, headers=PAGE | {"origin": origin})
    assert [seen.header("origin") for seen in rig.seen] == [None, "https://other.example"]
