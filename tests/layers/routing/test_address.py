import pytest

from tests.support.rig import Rig, one_stage
from tests.support.upstreams import answers


async def test_the_plans_headers_replace_the_callers():
    rig = Rig(one_stage("http", 100, upstream={"headers": {"Authorization": "Bearer ours"}}), answers())
    await rig.call("/p/s/x", headers={"authorization": "Bearer theirs"})
    assert [value for name, value in rig.seen[0].request.headers if name == b"authorization"] == [b"Bearer ours"]


@pytest.mark.parametrize(
    ("kind", "url", "path", "expected"),
    [
        ("openai", "http://u:8000/", "/v1/embeddings", "http://u:8000/v1/embeddings"),
        ("openai", "http://u:8000/v1", "/v1/embeddings", "http://u:8000/v1/embeddings"),
        ("openai", "http://u:8000/v1/", "/embeddings", "http://u:8000/v1/embeddings"),
        ("openai", "http://u/llm/v1", "/health", "http://u/llm/health"),
        ("openai", "http://v1", "/v1/models", "http://v1/v1/models"),
        ("triton", "u:8000/v2", "/v2/models/m/infer", "http://u:8000/v2/models/m/infer"),
        ("http", "https://u/api", "/a%2Fb/", "https://u/api/a%2Fb/"),
    ],
)
async def test_base_urls_work_as_people_copy_them(kind, url, path, expected):
    rig = Rig(one_stage(kind, 100, upstream={"urls": url}), answers())
    await rig.call("/p/s" + path, method="GET")
    assert rig.seen[0].url == expected


CALLERS = ["authorization", "api-key", "x-api-key", "cookie", "x-goog-api-key", "x-sessiontoken", "x-gateway-key"]
HARMLESS = ["idempotency-key", "x-tenant", "x-max-tokens", "user-agent"]


@pytest.mark.parametrize(
    ("upstream", "passed"),
    [
        ({"headers": {"X-Team": "a"}}, CALLERS),
        ({"headers": {"Ocp-Apim-Subscription-Key": "ours"}}, []),
        ({"headers": {"X-Odd": "Bearer ours"}}, []),
        ({"headers": {"X-Internal-Token": "ours"}, "pass_headers": "Cookie"}, ["cookie"]),
    ],
)
@pytest.mark.parametrize("path", ["/v1/embeddings", "/tokenize"])
async def test_an_upstream_with_a_key_of_its_own_gets_none_of_the_callers(upstream, passed, path):
    rig, names = Rig(one_stage("openai", 100, upstream=upstream), answers()), [*CALLERS, *HARMLESS]
    await rig.call(
        f"/p/s{path}?api_key=theirs&key=a", {}, headers=dict.fromkeys([*names, "proxy-authorization"], "theirs")
    )
    assert [name.decode() for name, value in rig.seen[0].request.headers if value == b"theirs"] == passed + HARMLESS
    assert rig.seen[0].request.query == ("api_key=theirs&key=a" if passed == CALLERS else "key=a")
