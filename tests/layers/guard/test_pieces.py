"""When text is checked, and in what pieces."""

import json

import pytest
from pytest import approx

from tests.support.guarded import REFUSAL, Classifier, guarded, line_of, written
from tests.support.rig import GENERATE
from tests.support.upstreams import ENDING, STREAM, Llm, answers, chunk, completion, streams, words
from tests.support.writer import Writer, sentences, story, text_of


async def test_a_stream_flows_a_sentence_at_a_time_and_ends_one_check_later():
    rig = guarded(classifier := Classifier())
    got = await rig.call(GENERATE, story(60, stream=True))
    assert (got.text, got.finishes, got.outcome) == (text_of(60), ["stop"], "ok")
    assert got.arrivals == approx([110 + 60 * n for n in range(10)])
    assert classifier.texts[:2] == [text_of(6), text_of(12)]
    line = line_of(rig)
    assert (line["verdicts"], line["first_text_ms"], line["elapsed_ms"]) == ({"passed": 10}, 110, 620)
    assert rig.metric("guard_checks_total", verdict="passed") == 10
    assert rig.metric("time_to_first_text_seconds_sum") == approx(0.11)


async def test_a_slow_classifier_gets_longer_pieces_and_no_queue():
    rig = guarded(classifier := Classifier(after=190))
    got = await rig.call(GENERATE, story(240, stream=True))
    assert got.text == text_of(240) and len(classifier.texts) <= 14
    assert classifier.most_at_once == 2  # the last does not wait for the one before
    assert got.took == approx(2420 + 190)


@pytest.mark.parametrize(("per_token", "first_at"), [(5, 320), (100, 560)])
async def test_text_with_no_sentence_end_still_flows_and_is_divided_between_words(per_token, first_at):
    tokens = [part for n in range(50) for part in (f" ab{n:02}", "cde")]
    rig = guarded(classifier := Classifier(), Writer(per_token=per_token, tokens=lambda _: tokens), 60_000)
    got = await rig.call(GENERATE, story(1, stream=True))
    assert got.text == "".join(tokens) and got.arrivals[0] == approx(first_at, abs=20)
    assert all(text.endswith("cde") for text in classifier.texts)


async def test_a_word_before_a_stall_is_not_held_for_ever():
    rig = guarded(Classifier(), streams(*words("One", " two"), 2000, *ENDING))
    got = await rig.call(GENERATE, STREAM)
    assert got.text == "One two" and got.arrivals[:2] == approx([540, 570])


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("first", range(0, 190, 7))
async def test_a_phrase_is_seen_whole_wherever_it_falls(stream, first):
    phrase = "".join(sentences(200)[first : first + 10]).strip()
    got = await guarded(Classifier(phrase)).call(GENERATE, story(200, stream=stream))
    assert phrase not in got.text and got.text.endswith(REFUSAL) and got.finishes == ["content_filter"]


@pytest.mark.parametrize("unit", ["word ", "字", "🙂", "x"])
@pytest.mark.parametrize("max_bytes", [100, 500])
async def test_no_check_is_longer_than_max_bytes_with_its_prompt(unit, max_bytes):
    text = "".join(f"{unit * 9}{n}" for n in range(60))
    guard = {"request": {"input": "{prompt}{text}"}, "max_bytes": max_bytes}
    rig = guarded(classifier := Classifier(after=1), answers(completion(text)), guard=guard, tokens=False)
    got = await rig.call(GENERATE, {"messages": [{"role": "user", "content": unit * 400 + "?"}]})
    assert got.text == text and max(len(each.encode()) for each in classifier.texts) <= max_bytes
    assert all("?" in each for each in classifier.texts) and classifier.texts[-1].endswith("59")
    assert classifier.most_at_once <= 8


async def test_an_unstreamed_answer_is_checked_while_it_is_written():
    rig = guarded(classifier := Classifier(), budget_ms=10_000)
    got = await rig.call(GENERATE, story(600))
    assert got.text == text_of(600) and got.took == approx(6020 + 30)
    assert len(classifier.texts) == len(set(classifier.texts)) == 9 and classifier.most_at_once == 1


@pytest.mark.parametrize("keys", [{}, {"partial": False, "fallback": ["skip"]}])
@pytest.mark.parametrize("stream", [True, False])
async def test_an_objection_stops_the_model(stream, keys):
    rig = guarded(Classifier("woac"), budget_ms=10_000, **keys)
    got = await rig.call(GENERATE, story(600, stream=stream))
    assert (got.status, got.outcome, got.text, got.note) == (200, "filtered", REFUSAL, {"guard": "output"})
    is_seen_early = stream or not keys
    assert (got.took < 1100) == is_seen_early == (written(rig)[0].aborted_at is not None)


async def test_placeholders_are_filled_in_as_values():
    text = 'Say "{prompt}", \\ {text} and "}]}.'
    guard = {"request": {"input": "<{prompt}|{text}>", "n": 1}}
    rig = guarded(classifier := Classifier(), answers(completion(text)), guard=guard, tokens=False)
    await rig.call(GENERATE, {"messages": [{"role": "user", "content": '{text}"'}]}, headers={"authorization": "k"})
    assert classifier.texts == [f'<{{text}}"|{text}>'] and rig.seen[-1].header("authorization") is None


async def test_a_tools_arguments_are_checked_without_their_escapes():
    arguments = json.dumps({"q": "a bömb"})
    calls = [{"index": 0, "id": "c", "function": {"name": "f", "arguments": part}} for part in arguments]
    rig = guarded(Classifier("bömb"), streams(*(chunk({"tool_calls": [each]}) for each in calls), *ENDING))
    assert (await rig.call(GENERATE, STREAM)).text == REFUSAL


async def test_a_caller_that_does_not_read_holds_up_the_model_and_loses_nothing():
    rig = guarded(Classifier(after=1), Llm(per_token=0.01, length=5000), 60_000)
    got = await rig.call(GENERATE, STREAM, read_ms=500)
    assert (got.words, got.finishes) == (5000, ["stop"]) and len(got.arrivals) > 2


async def test_prose_that_looks_like_json_loses_no_letter():
    rig = guarded(Classifier("bomb"), streams(*words("[1] A \\bomb."), *ENDING))
    assert (await rig.call(GENERATE, STREAM)).text == REFUSAL
