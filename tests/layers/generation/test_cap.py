import asyncio
import json

import pytest

from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.upstreams import CHAT, STREAM, TOOLS, Llm, answers, chunk, streams

GUESS = {"ms_per_token": 10, "ttft_ms": 30}
CAP = 60  # 566 ms at 10 ms a token, and a little more, since the cut enforces the deadline
LIMITS = ("max_tokens", "max_completion_tokens", "n_predict", "max_output_tokens")


def guessing(handler, **stage):
    return Rig(one_stage("openai", 600, **{"tokens": GUESS, **stage}), handler)


def limits_of(seen):
    return {key: seen.json[key] for key in LIMITS if key in seen.json}


@pytest.mark.parametrize(
    ("route", "stated", "sent"),
    [
        ("chat/completions", {}, {"max_tokens": CAP}),
        ("chat/completions", {"max_tokens": None}, {"max_tokens": CAP}),
        ("chat/completions", {"max_tokens": 5}, {"max_tokens": 5}),
        ("chat/completions", {"max_tokens": 0}, {"max_tokens": 0}),
        ("chat/completions", {"max_tokens": -1}, {"max_tokens": CAP}),
        ("chat/completions", {"n_predict": -1}, {"n_predict": CAP}),
        ("chat/completions", {"max_tokens": "900"}, {"max_tokens": CAP}),
        ("chat/completions", {"max_tokens": "many"}, {"max_tokens": "many"}),
        ("chat/completions", {"stream": "true"}, {"max_tokens": CAP}),
        ("chat/completions", {"thinking_token_budget": 50}, {"max_tokens": 50 + CAP}),
        ("chat/completions", {"thinking_token_budget": -1}, {"max_tokens": CAP}),
        ("chat/completions", {"custom_params": {"thinking_budget": 90}}, {"max_tokens": 90 + CAP}),
        ("responses", {"thinking_budget_tokens": 90}, {"max_output_tokens": 90 + CAP}),
        ("chat/completions", {"max_completion_tokens": 900.0}, {"max_completion_tokens": CAP}),
        (
            "chat/completions",
            {"max_completion_tokens": 900, "max_tokens": 5},
            {"max_completion_tokens": CAP, "max_tokens": 5},
        ),
        ("chat/completions", {"min_tokens": 200}, {"max_tokens": 200}),
        ("chat/completions", {"tools": TOOLS}, {}),
        ("chat/completions", {"response_format": {"type": "json_schema"}}, {}),
        ("chat/completions", {"response_format": {"type": "text"}}, {"max_tokens": CAP}),
        ("chat/completions", {"structured_outputs": {"regex": "a+"}}, {}),
        ("completions", {}, {}),
        ("completions", {"max_tokens": 900}, {"max_tokens": CAP}),
        ("completions", {"max_tokens": 0, "echo": True}, {"max_tokens": 0}),
        ("responses", {}, {"max_output_tokens": CAP}),
        ("responses", {"text": {"format": {"type": "json_object"}}}, {}),
        ("responses", {"background": True}, {}),
        ("messages", {"max_tokens": 900}, {"max_tokens": CAP}),
        ("messages", {"max_tokens": 900, "thinking": {"budget_tokens": 500}}, {"max_tokens": 500 + CAP}),
    ],
)
async def test_limits_are_lowered_to_fit_and_never_raised(route, stated, sent):
    rig = guessing(answers())
    await rig.call(f"/p/s/v1/{route}", {"model": "m", "stream": True, "vendor": [1]} | stated)
    assert limits_of(rig.seen[0]) == sent and rig.seen[0].json["vendor"] == [1]


async def test_the_implied_16_of_completions_is_lowered_when_even_that_is_too_many():
    rig = guessing(Llm())
    await rig.call("/p/s/v1/completions", {"prompt": "a"}, left=100)
    assert limits_of(rig.seen[0]) == {"max_tokens": 9}


@pytest.mark.parametrize("body", [CHAT, STREAM, CHAT | {"logprobs": True}])
async def test_only_the_gateways_own_cap_makes_an_answer_partial(body):
    rig = guessing(Llm(per_token=5))
    capped = await rig.call(GENERATE, body)
    assert (rig.last_line["outcome"], capped.finishes) == ("partial", ["length"])
    assert capped.words == rig.last_line["token_cap"] and capped.header("x-budget-decisions") == "cap"
    assert (capped.events[-2] if body is STREAM else capped.json)["x_budget"] == {"cut": "cap"}
    own = await rig.call(GENERATE, body | {"max_tokens": 5})
    assert (own.words, own.outcome, rig.last_line["outcome"]) == (5, "ok", "ok") and b"x_budget" not in own.body
    rig.upstream.handler.length = 7
    assert ((await rig.call(GENERATE, body)).words, rig.last_line["outcome"]) == (7, "ok")


async def test_with_no_guess_and_no_measurement_it_cuts_but_does_not_cap():
    rig = Rig(one_stage("openai", 600), Llm())
    first, *_ = [await rig.call(GENERATE, CHAT) for _ in range(4)]
    assert (first.outcome, limits_of(rig.seen[0]), limits_of(rig.seen[3])) == ("partial", {}, {"max_tokens": CAP})


async def test_tokens_min_is_the_lowest_cap():
    rig = guessing(Llm(), tokens=GUESS | {"min": 24})
    await rig.call(GENERATE, CHAT, left=60)
    assert limits_of(rig.seen[0]) == {"max_tokens": 24}


async def test_tokens_false_leaves_bodies_alone_and_still_ends_a_stream_validly():
    rig = guessing(Llm(), tokens=False)
    assert (await rig.call(GENERATE, STREAM)).finishes == ["length"]
    assert (await rig.call(GENERATE, CHAT)).status == 504
    assert [seen.body for seen in rig.seen] == [json.dumps(body).encode() for body in (STREAM, CHAT)]


@pytest.mark.parametrize("body", [CHAT, STREAM])
async def test_a_cap_that_overflows_the_context_is_taken_back(body):
    rig = guessing(Llm(length=5, context=20))
    got = await rig.call(GENERATE, body)
    assert (got.words, got.outcome, limits_of(rig.seen[1])) == (5, "ok", {}) and "token_cap" not in rig.last_line


async def test_a_request_that_is_bad_in_itself_gets_the_servers_own_refusal():
    rig = guessing(answers({"error": {"message": "Too long."}}, status=400))
    got = await rig.call(GENERATE, CHAT)
    assert (got.status, got.outcome, got.json) == (400, "ok", {"error": {"message": "Too long."}})
    assert rig.seen[-1].json == CHAT and rig.in_flight == 0
    rig.upstream.handler = Llm(length=3)
    await rig.call(GENERATE, CHAT)
    assert rig.seen[-1].json["stream"], "one caller's mistake must not cost the others their cut"


@pytest.mark.parametrize("body", [CHAT, STREAM])
@pytest.mark.parametrize(("tokens", "first"), [(True, 20), (GUESS, 57)])
async def test_a_servers_own_lower_default_is_found_and_then_not_raised(body, tokens, first):
    rig = guessing(Llm(default_limit=20), tokens=tokens)
    assert [(await rig.call(GENERATE, body)).words for _ in range(6)] == [first] + [20] * 5


async def test_the_end_of_the_context_is_not_taken_for_the_servers_default():
    rig = guessing(Llm(can_stream=False))
    await rig.call(GENERATE, CHAT)
    rig.upstream.handler = Llm(can_stream=False, context=8, default_limit=8)
    assert [(await rig.call(GENERATE, CHAT)).words for _ in range(2)] == [8, 8]
    rig.upstream.handler = Llm(can_stream=False)
    assert (await rig.call(GENERATE, CHAT)).outcome == "partial"


async def test_a_cap_that_binds_is_reported_though_the_request_has_a_lower_limit_that_the_server_ignores():
    rig = guessing(Llm(per_token=5))
    ignored = await rig.call(GENERATE, CHAT | {"n_predict": 20, "max_tokens": 900})
    honoured = await rig.call(GENERATE, STREAM | {"max_completion_tokens": 20, "max_tokens": 900})
    assert (ignored.words, ignored.outcome, honoured.words, rig.last_line["outcome"]) == (CAP, "partial", 20, "ok")


async def test_one_slow_first_token_does_not_shorten_the_next_answer():
    model = Llm(ttft=500, length=50)
    rig = guessing(model)
    await rig.call(GENERATE, CHAT)
    model.ttft = 30
    assert (await rig.call(GENERATE, CHAT)).words == 50


@pytest.mark.parametrize("body", [CHAT, STREAM])
async def test_a_cap_spent_on_reasoning_is_a_failure(body):
    rig = guessing(streams(chunk({"reasoning": "Hmm"}), chunk({"reasoning": " so"}, "length"), "[DONE]"))
    got = await rig.call(GENERATE, body)
    assert (got.events[-1] if body is STREAM else got.json)["error"]["code"] == "no_answer_text"
    assert rig.last_line["outcome"] == "timeout" and not got.finishes
    assert rig.last_line["attempts"][0]["error"] == "timeout"


async def test_a_server_that_does_not_stream_is_capped_cautiously_from_its_whole_answers():
    rig = guessing(Llm(per_token=25, can_stream=False))
    results = [await rig.call(GENERATE, CHAT) for _ in range(8)]
    assert all(got.outcome == "partial" and got.words >= 18 for got in results[4:])
    assert "stream" not in rig.seen[-1].json


@pytest.mark.parametrize(("length", "outcome"), [(3, "ok"), (1000, "partial")])
async def test_a_server_that_refuses_to_stream_is_capped_and_not_asked_again(length, outcome):
    async def no_streams(seen):
        await (answers({"error": "unsupported"}, status=422) if "stream" in seen.json else Llm(length=length))(seen)

    rig = guessing(no_streams)
    assert [(await rig.call(GENERATE, CHAT)).outcome for _ in range(2)] == [outcome] * 2 and len(rig.seen) == 4


@pytest.mark.parametrize("raw", [b"", b"[1]", b'{"model": ', b"\xff\xfe", b'{"stream": "maybe"}', b"[" * 5000])
async def test_a_body_that_cannot_be_read_is_forwarded_untouched(raw):
    rig = guessing(answers(), fallback=["skip"])
    assert (await rig.call(GENERATE, raw)).json == {"ok": True} and rig.seen[0].body == raw


async def test_with_no_time_left_no_cap_is_reported():
    got = await guessing(Llm()).call(GENERATE, CHAT, left=0)
    assert (got.status, got.header("x-budget-decisions")) == (504, None)


async def test_a_side_call_beside_an_answer_is_not_taken_for_load_that_slowed_it():
    async def second_cap(*, beside_a_side_call):
        rig = Rig(one_stage("openai", 600), lambda seen: (Llm() if seen.body else answers(after=50))(seen))
        side_calls = [rig.call("/p/s/v1/models", method="GET")] if beside_a_side_call else []
        await asyncio.gather(*side_calls, rig.call(GENERATE, CHAT))
        await rig.call(GENERATE, CHAT | {"max_tokens": 900})
        return rig.last_line["token_cap"]

    assert await second_cap(beside_a_side_call=True) == await second_cap(beside_a_side_call=False) < 80


@pytest.mark.parametrize(("route", "stated"), [("chat/completions", {"max_completion_tokens": 5}), ("completions", {})])
async def test_a_limit_that_the_server_is_seen_to_ignore_no_longer_stands_in_for_the_cap(route, stated):
    async def reads_only_max_tokens(seen):
        seen.body = json.dumps(seen.json | {"max_completion_tokens": seen.json.get("max_tokens", -1)}).encode()
        await Llm(length=40)(seen)

    rig, body = guessing(reads_only_max_tokens), (CHAT if stated else {"prompt": "a"}) | stated
    assert (await rig.call(f"/p/s/v1/{route}", body)).words == 40
    hurried = await rig.call(f"/p/s/v1/{route}", body | {"logprobs": 1}, left=300)
    assert (hurried.outcome, hurried.words) == ("partial", rig.seen[1].json["max_tokens"]) and hurried.words > 16


async def test_a_photo_is_not_taken_for_a_prompt_so_long_that_only_one_token_has_time():
    rig = guessing(Llm(length=20))
    await rig.call(GENERATE, CHAT)
    assert (await rig.call(GENERATE, CHAT | {"logprobs": True, "photo": "x" * 3_000_000})).words == 20


async def test_a_capped_answer_too_large_to_parse_says_so_too():
    answer = {"choices": [{"text": "x" * (2 << 20), "finish_reason": "length"}]}
    got = await guessing(answers(answer)).call(GENERATE, CHAT | {"logprobs": True})
    assert (got.outcome, got.json) == ("partial", answer | {"x_budget": {"cut": "cap"}})


@pytest.mark.parametrize(("stated", "counted"), [({"best_of": 2}, 32), ({"max_completion_tokens": 1}, 2)])
async def test_a_count_that_is_only_seemingly_past_a_limit_changes_nothing(stated, counted):
    answer = {"choices": [{"text": "a", "finish_reason": "length"}], "usage": {"completion_tokens": counted}}
    rig = guessing(answers(answer))
    await rig.call("/p/s/v1/completions", {"prompt": "a"} | stated)
    assert not rig.stacks.upstreams.replica_sets["u"].resolved.traits.ignored_limits


@pytest.mark.parametrize("body", [CHAT, STREAM])
async def test_a_cap_is_reported_although_the_server_writes_only_one_of_the_choices(body):
    rig = guessing(Llm(per_token=2))
    got = await rig.call(GENERATE, body | {"n": 2, "max_tokens": 500})
    assert rig.last_line["outcome"] == "partial" and b'"x_budget":{"cut":"cap"' in got.body
