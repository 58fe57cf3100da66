import pytest

from tests.support.rig import Rig, one_stage
from tests.support.upstreams import answers


async def test_the_plans_headers_replace_the_callers():
    rig = Rig(one_stage("http", 100, upstream={"headers": {"Authorization": "Bearer ours"}}), answers())
    await rig.call("/p/s/x", headers={"authorization": "Bearer theirs"})
    assert [value for name, value in rig.seen[0].call.headers if name == b"authorization"] == [b"Bearer ours"]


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
