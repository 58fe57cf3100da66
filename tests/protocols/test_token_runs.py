import json

from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.protocols.openai.chat_answer import ChoicesAnswer
from gateway.protocols.openai.token_runs import texts_of

TEXTS = st.sampled_from(["a", " two words", "\n", '"', "\\", '","', "é", "\ud83d", "", "<think>", "</think", ">"])
USUAL = st.builds(lambda text: {"content": text}, TEXTS)
ODD = st.builds(lambda text, key, value: {"content": text, key: value}, TEXTS, st.just("reasoning"), st.none() | TEXTS)


def event(delta, separators=(",", ":")):
    choice = {"index": 0, "delta": delta, "finish_reason": None}
    return f"data: {json.dumps({'id': 'c', 'choices': [choice]}, separators=separators)}\n\n".encode()


def state_of(answer):
    return answer.whole(), answer.pieces, answer.text_pieces, answer.text_length, answer.has_text, answer.garbled


@settings(max_examples=500)
@given(st.lists(st.lists(USUAL, max_size=6) | st.lists(USUAL | ODD, max_size=6), max_size=3), st.booleans())
def test_tokens_read_together_give_the_same_answer_as_one_by_one(runs, has_spaces):
    together, one_by_one = (ChoicesAnswer(1, 0, chat=True, wants_usage=False) for _ in range(2))
    for deltas in runs:
        chunks = [event(delta, (", ", ": ") if has_spaces else (",", ":")) for delta in deltas]
        assert together.read_all(chunks) == [one_by_one.read_all([chunk])[0] for chunk in chunks]
        assert state_of(together) == state_of(one_by_one)


def test_only_chunks_that_differ_in_nothing_else_are_a_run():
    chunks = [event({"role": "assistant", "content": text, "refusal": None}) for text in ("One", ' "two"')]
    assert texts_of(chunks) == ["One", ' "two"']
    assert texts_of([*chunks, event({"content": "three"})]) is None
