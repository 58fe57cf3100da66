import pytest

from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import CHAT, TOOLS, Llm, answers
from tests.support.virtual_time import pause


async def test_model_replaces_the_one_in_a_json_body_and_nothing_else():
    rig = Rig(one_stage("openai", 100, model="small"), answers())
    body = {"model": "big", "input": "é", "seed": 2**70, "vendor": {"x": [1.5]}}
    await rig.call("/p/s/v1/embeddings", body, headers={"content-md5": "stale"})
    assert rig.seen[0].json == body | {"model": "small"} and rig.seen[0].header("content-md5") is None


async def test_model_replaces_the_one_in_a_form():
    rig = Rig(one_stage("openai", 100, model="small"), answers())
    form = b'--b\r\nContent-Disposition: form-data; name="model"\r\n\r\nbig\r\n--b--\r\n'
    await rig.call("/p/s/v1/audio/transcriptions", form, headers={"content-type": "multipart/form-data; boundary=b"})
    assert rig.seen[0].body == form.replace(b"big", b"small")


async def test_model_replaces_the_one_in_a_triton_path():
    rig = Rig(one_stage("triton", 100, model="small"), answers())
    await rig.call("/p/s/v2/models/big/versions/3/infer", {})
    await rig.call("/p/s/v2/models/big/ready", method="GET")
    assert [seen.url for seen in rig.seen] == ["http://u/v2/models/small/infer", "http://u/v2/models/small/ready"]


async def test_a_model_that_cannot_be_replaced_is_reported():
    got = await Rig(one_stage("openai", 100, model="small"), answers()).call("/p/s/v1/embeddings", b"not json")
    assert got.header("x-budget-decisions") == "model_kept"


async def test_last_call_forbids_tools_only_when_the_run_is_nearly_out_of_time():
    rig = Rig(one_stage("openai", 5000, last_call_ms=2000), Llm(length=3))
    await rig.call(GENERATE, CHAT | {"tools": TOOLS}, run="r")
    await pause(3000)
    got = await rig.call(GENERATE, CHAT | {"tools": TOOLS, "tool_choice": "required"}, run="r")
    await rig.call(GENERATE, CHAT, run="r")
    assert [seen.json.get("tool_choice") for seen in rig.seen] == [None, "none", None]
    assert got.header("x-budget-decisions") == "last_call"


@pytest.mark.parametrize(("route", "choice"), [("responses", "none"), ("messages", {"type": "none"})])
async def test_last_call_speaks_each_api(route, choice):
    rig = Rig(one_stage("openai", 5000, last_call_ms=2000), answers())
    await rig.call(f"/p/s/v1/{route}", {"tools": TOOLS}, left=1000)
    assert rig.seen[0].json["tool_choice"] == choice
