"""Whatever a model server would accept gets the plan's model, cap, cut and fallbacks, and keeps its other values."""

import gzip
import json
import zlib

import pytest

from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.tensors import framed, unframed
from tests.support.traffic import by_host
from tests.support.upstreams import CHAT, Llm, answers, hangs

SORRY = [{"static": {"text": "Sorry."}}]
PHOTO = {"messages": [{"role": "user", "content": [{"image_url": {"url": "data:;base64," + "QUJD" * 400_000}}]}]}
ODD = {"user": "clipped \ud83c", "bias": [float("nan"), float("-inf"), 2**70, 0.1], "ünï": "日本"}
GZIP = {"content-encoding": "gzip"}


def text_of(body):
    return json.dumps(body).encode()


FORMS = {
    "odd values": (ODD, text_of, {}),
    "odd and wide": (ODD | {"wide": [{}] * 300}, text_of, {}),
    "beyond a float": ({"bias": 1e300}, lambda body: text_of(body).replace(b"1e+300", b"1e999"), {}),
    "BOM": ({}, lambda body: json.dumps(body).encode("utf-8-sig"), {}),
    "UTF-16": ({}, lambda body: json.dumps(body).encode("utf-16"), {}),
    "gzip": ({}, lambda body: gzip.compress(text_of(body)), GZIP),
    "gzip in two": ({}, lambda body: gzip.compress(text_of(body)[:9]) + gzip.compress(text_of(body)[9:]), GZIP),
    "not compressed at all": ({}, text_of, {"content-encoding": "utf-8"}),
    "deflate": ({}, lambda body: zlib.compress(text_of(body)), {"content-encoding": "deflate"}),
    "photo": (PHOTO, text_of, {}),
    "photo, odd, BOM": (PHOTO | ODD, lambda body: json.dumps(body, indent=1).encode("utf-8-sig"), {}),
    "photo in gzip": (PHOTO, lambda body: gzip.compress(text_of(body)), GZIP),
    "long talk": ({"messages": [{"role": "user", "content": 'a "b" \\'}] * 30_000}, text_of, {}),
}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("form", FORMS)
async def test_it_gets_the_model_the_cap_and_the_cut_and_keeps_the_rest(form, streamed):
    extra, encode, headers = FORMS[form]
    rig = Rig(one_stage("openai", 600, model="real", tokens={"ms_per_token": 10}), Llm(per_token=40))
    got = await rig.call(GENERATE, raw := encode(CHAT | extra | {"stream": streamed}), headers=headers)
    assert (got.words, got.finishes, rig.last_line["outcome"]) == (15, ["length"], "partial")
    sent, asked = rig.seen[0].json, json.loads(encode(CHAT | extra) if not headers else text_of(CHAT | extra))
    assert (sent["model"], sent["max_tokens"], rig.seen[0].header("content-encoding")) == ("real", 63, None) and raw
    assert json.dumps({key: sent[key] for key in asked}) == json.dumps(asked | {"model": "real"})


@pytest.mark.parametrize(("streamed", "shape"), [(False, "application/json"), (True, "text/event-stream")])
@pytest.mark.parametrize("form", FORMS)
async def test_it_gets_every_step_of_the_chain_in_the_shape_that_it_asked_for(form, streamed, shape):
    extra, encode, headers = FORMS[form]
    raw, plan = (
        encode(CHAT | extra | {"stream": streamed}),
        one_stage("openai", 600, model="m", fallback=["cache", *SORRY]),
    )
    plan["upstreams"]["v"] = {"kind": "openai", "urls": "http://v"}
    plan["pipelines"]["p"]["stages"][0]["fallback"].insert(1, {"upstream": "v", "model": "small"})
    rig, outcomes = Rig(plan, hangs), []
    for rig.upstream.handler in (hangs, by_host(u=hangs, v=Llm(length=3)), Llm(length=3), hangs):
        got = await rig.call(GENERATE, raw, headers=headers)
        outcomes.append(got.outcome)
        assert got.text and got.header("content-type").startswith(shape)
    assert outcomes == ["static", "fallback", "ok", "cached"]


@pytest.mark.parametrize("form", FORMS)
async def test_with_nothing_to_edit_it_is_sent_as_it_came(form):
    extra, encode, headers = FORMS[form]
    rig = Rig(one_stage("openai", 600), answers())
    await rig.call("/p/s/v1/embeddings", raw := encode(CHAT | extra), headers=headers)
    assert (rig.seen[0].body, rig.seen[0].header("content-encoding")) == (raw, headers.get("content-encoding"))


@pytest.mark.parametrize("mode", ["enforce", "observe"])
async def test_what_is_decompressed_is_bounded_but_observe_mode_refuses_nothing(mode):
    rig = Rig(one_stage("triton", 600, limits={"max_body_mb": 2}, mode=mode), answers())
    got = await rig.call("/p/s/v2/models/m/infer", gzip.compress(b" " * (50 << 20)), headers=GZIP)
    assert got.status == {"enforce": 413, "observe": 200}[mode] and rig.proxy.buffers.held_bytes == 0
    assert mode == "observe" or "decompressed, is larger than 2 MB" in got.json["error"]


@pytest.mark.parametrize("raw", [b"not gzip", gzip.compress(text_of(CHAT))[:-5]], ids=["other", "short"])
async def test_what_cannot_be_decompressed_is_the_servers_to_refuse(raw):
    rig = Rig(one_stage("openai", 600, model="real", fallback=SORRY), answers(status=400))
    got = await rig.call(GENERATE, raw, headers=GZIP)
    assert (got.status, rig.seen[0].body, got.header("x-budget-decisions")) == (400, raw, "unread, model_kept")
    rig.upstream.handler = hangs
    assert (await rig.call(GENERATE, raw, headers=GZIP)).status == 504, "no shape is guessed for the apology"


@pytest.mark.parametrize("kind", ["openai", "http"])
@pytest.mark.parametrize("position", [0, 1, 2])
async def test_a_large_form_gets_the_model_wherever_that_is(kind, position):
    parts = [b'name="file"; filename="a.wav"\r\n\r\n' + bytes(range(256)) * 9000] * 2
    parts.insert(position, b'name="model"\r\n\r\nbig')
    parts = (b"--b\r\nContent-Disposition: form-data; %b\r\n" % part for part in parts)
    form, rig = b"".join(parts) + b"--b--\r\n", Rig(one_stage(kind, 100, model="small"), answers())
    await rig.call("/p/s/v1/audio/transcriptions", form, headers={"content-type": "multipart/form-data; boundary=b"})
    assert rig.seen[0].body == form.replace(b"\r\nbig\r\n", b"\r\nsmall\r\n")


async def test_a_large_rerank_is_skipped_in_its_input_order():
    rig = Rig(one_stage("openai", 100, optional=True), hangs)
    got = await rig.call("/p/s/v1/rerank", {"query": "q", "documents": ["a, [b]" * 99_000] * 3})
    assert [each["index"] for each in got.json["results"]] == [0, 1, 2]


@pytest.mark.parametrize(("outputs", "attempts"), [([], 2), ([{"parameters": {"shared_memory_region": "r"}}], 1)])
async def test_a_large_tensor_is_retried_unless_it_uses_shared_memory(outputs, attempts):
    rig, tensor = Rig(one_stage("triton", 600, retry={}), answers(status=503)), b"\x01" * (2 << 20)
    body, headers = framed({"inputs": [], "outputs": outputs}, tensor)
    await rig.call("/p/s/v2/models/m/infer", body, headers=headers)
    assert [unframed(seen)[1] for seen in rig.seen] == [tensor] * attempts


async def test_large_json_tensors_of_which_one_may_be_in_shared_memory_are_not_repeated():
    rig = Rig(one_stage("triton", 600, retry={}), answers(status=503))
    inputs = [{"parameters": {"shared_memory_region": "r"}}, {"data": [0.5] * 400_000}]
    for count in (1, 2):
        await rig.call("/p/s/v2/models/m/infer", {"inputs": inputs[-count:]})
    assert [seen.request.repeatable for seen in rig.seen] == [True, True, False]


async def test_large_bodies_that_the_server_cannot_parse_open_no_breaker():
    rig = Rig(one_stage("openai", 600), answers({"error": {"message": "[json.exception.parse_error.101]"}}, status=500))
    assert {(await rig.call(GENERATE, CHAT | PHOTO | ODD)).status for _ in range(25)} == {500} and len(rig.seen) == 25


async def test_a_models_name_that_is_not_valid_unicode_breaks_no_figures():
    rig = Rig(one_stage("openai", 600), Llm(length=3))
    assert (await rig.call(GENERATE, CHAT | {"model": "m\ud83c"})).json["model"] == "m\ud83c"
    assert [list(paces.by_model) for paces in rig.stacks.paces.values()] == [[""]]
