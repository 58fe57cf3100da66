import asyncio
from collections import Counter

import pytest

from tests.support.rig import Rig, one_stage
from tests.support.upstreams import answers
from tests.support.virtual_time import pause

THREE = {"urls": ["http://a", "http://b", "http://c"]}


async def test_idle_replicas_take_turns_and_a_slow_one_gets_less():
    async def slow_a(seen):
        await answers(after=500 if seen.url.startswith("http://a") else 5)(seen)

    rig = Rig(one_stage("http", 1000, upstream=THREE), slow_a)
    for _ in range(6):
        await rig.call("/p/s/")
    assert set(Counter(seen.url for seen in rig.seen).values()) == {2}
    calls = []
    for _ in range(40):
        calls.append(asyncio.create_task(rig.call("/p/s/")))
        await pause(10)
    await asyncio.gather(*calls)
    assert Counter(seen.url for seen in rig.seen[6:])["http://a/"] == 1


async def test_a_triton_sequence_stays_on_one_replica_and_is_never_repeated():
    rig = Rig(one_stage("triton", 100, upstream=THREE), answers())
    for _ in range(4):
        await rig.call("/p/s/v2/models/m/infer", {"parameters": {"sequence_id": 7}, "inputs": []})
    assert len({seen.url for seen in rig.seen}) == 1 and not any(seen.call.repeatable for seen in rig.seen)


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
