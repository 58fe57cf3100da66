import random

import pytest

from gateway.protocols.generation import markdown
from gateway.protocols.generation.endings import Ending, before_open_number, ending, releasable

RUN_ON = "and the road went on " * 15
TABLE = "| Plan | Price |\n|---|---|\n"

# Each text should end at the ¦.
ENDINGS = [
    ("It rained.¦ Then the", "sentence"),
    ("It rained. Then it stopped.¦", "sentence"),
    ("Is it far?¦ \n\n", "sentence"),
    ('She said "Go home."¦ Then', "sentence"),
    ('It rained.¦ "Stop!" she said to', "sentence"),
    ("It rained.¦ We waited... and", "sentence"),
    ("It rained.¦ Ask Dr.", "sentence"),
    ("It rained.¦ Ask Dr. Lee or J. Smith, e.g. on", "sentence"),
    ("It rained.¦ See example.com for", "sentence"),
    ("It rained.¦ Pi is 3.", "sentence"),
    ("It rained.¦ Pi is 3.14 or", "sentence"),
    ("It rained in 1999.¦ Then", "sentence"),
    ("It rained.¦ Do this: 1. Mix", "sentence"),
    ("It is **late.**¦ We", "sentence"),
    ("It rained.¦ It is **late. Go home. Now", "sentence"),
    ("It rained.¦ Type `a. B` or `c. D", "sentence"),
    ("So x**2 and 2 ** 3 grow.¦ Then", "sentence"),
    ("It rained.¦\n\n## Why? The causes\n\nThe", "sentence"),
    ("It rained.¦\n\n**The causes**\n", "sentence"),
    ("It rained.¦\n\nThe causes\n---\n", "sentence"),
    ("It rained.¦ Take these:\n\n1.", "sentence"),
    ("It rained.¦\n\n**Take these:**\n- ", "sentence"),
    (f"It rained.¦\n\n{TABLE}| Pro", "sentence"),
    ("It rained.¦ Run this:\n```sh\nls -", "sentence"),
    ("下雨了。¦我们在", "sentence"),
    ("彼は「行こう。」¦そして", "sentence"),
    ("下雨了。¦“我们", "sentence"),
    ("Er sagte „Geh.“¦ Dann", "sentence"),
    ("बारिश हुई।¦ फिर हम", "sentence"),
    ("هل أمطرت؟¦ ثم ذهب", "sentence"),
    ("ฝนตกหนัก¦ เรากลับบ้", "sentence"),
    ("Шёл дождь.¦ Пришёл проф. Иванов и", "sentence"),
    ("Half \ud83d a pair.¦ Then \ud83d", "sentence"),
    ("1. Mix\n2. Bake¦\n3.", "item"),
    ("1. Mix\r\n2. Bake.¦\r\n3. Co", "item"),
    ("- Flour¦\n- Fruit:\n  - ", "item"),
    ("1. Mix it.¦\n2. **Bake**\n", "item"),
    ("1. Mix\n2. Bake it.¦ Then", "sentence"),
    (f"{TABLE}| Pro | $1,250.50 |¦\n| Max | $1,2", "row"),
    (f"{TABLE}| Pro | $5 |¦", "row"),
    (f"{TABLE}| Pro | $5 |¦\n| It is new. Try it |", "row"),
    ("Plan | Price\n--- | ---\nPro | 5¦\nMax | 1", "row"),
    ("```\nx = 1\n```¦", "line"),
    ("```\nx = 1\n```¦\nThis sets", "line"),
    ("The rain comes down\non field and town¦\nand", "line"),
    (f"It rained. {RUN_ON}to order¦ 12", "word"),
    (f"{RUN_ON}for¦ 12 50", "word"),
    (f"{RUN_ON}to¦ **the old mill and", "word"),
    (f"{RUN_ON}to these:¦\n1. Th", "word"),
    ("下雨了。" + "我们走在路上" * 15 + "订¦单1234", "word"),
    ("我们走在路上" * 3 + "花¦了三百五", "word"),
    ("เรากลับบ้าน" * 3 + "¦น้ำ", "word"),
]


@pytest.mark.parametrize(("marked", "place"), ENDINGS, ids=lambda value: ascii(value[-30:]))
def test_an_answer_ends_at_its_last_place(marked, place):
    assert ending(marked.replace("¦", "")) == Ending(marked.index("¦"), "", place)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("```py\nx = 1\n\ny = 12", "```py\nx = 1\n```"),
        ("```py\nx = 1\n``", "```py\nx = 1\n```"),
        ("~~~\n# One. Two\n# Three. Fo", "~~~\n# One. Two\n~~~"),
        ("````md\n```\nx\n```\ny", "````md\n```\nx\n```\n````"),
        ("1. Run:\n   ```\n   ls\n   cd", "1. Run:\n   ```\n   ls\n   ```"),
        ("- ```\n  ls\n  cd", "- ```\n  ls\n  ```"),
        ("```\na\n```\n```\nb\nc", "```\na\n```\n```\nb\n```"),
    ],
)
def test_an_open_fence_is_closed(text, shown):
    length, closing, place = ending(text)
    assert (text[:length] + closing, place) == (shown, "line")


@pytest.mark.parametrize(
    "text", ["", " \n", "The", "Your order 1", "# Rivers\n\nThe", "1.", "```py\n", "我们在", TABLE]
)
def test_a_few_words_are_no_answer(text):
    assert ending(text) is None and releasable(text) == 0


# The ¦ shows how much has been sent.
@pytest.mark.parametrize(
    ("marked", "shown", "place"),
    [
        ("It rained.\n\n¦Then we", "It rained.\n\n", "sentence"),
        ("It rained. Th¦en we le", "It rained. Then we", "word"),
        ("It rained. Then¦ we", "It rained. Then", "word"),
        ("It rai¦ned. Then", "It rained.", "sentence"),
        ("Unbel¦ievab", "Unbelievab", "word"),
        ("Order ¦12", "Order ", "word"),
        ("```\nx = 1\n¦y", "```\nx = 1\n```", "line"),
        ("```\nx = 1\n``¦", "```\nx = 1\n```", "word"),
    ],
)
def test_what_was_sent_is_kept(marked, shown, place):
    text = marked.replace("¦", "")
    found = ending(text, marked.index("¦"))
    assert (text[: found.length] + found.closing, found.place) == (shown, place)


@pytest.mark.parametrize(
    "marked",
    ["It rained.¦ See example.", "It rained.¦ Then we", "- One¦\n- Two", "```\nx¦\n```", f"Go. {RUN_ON}to¦ th"],
)
def test_only_a_sure_place_is_released(marked):
    assert releasable(marked.replace("¦", "")) == marked.index("¦")


@pytest.mark.parametrize(
    "marked",
    [
        "¦",
        "order ¦1",
        "$¦1,250.",
        "at ¦12:",
        "1 or ¦2",
        "¦12 ",
        "Pay ¦12 5",
        "end.¦",
        "3..¦",
        "رقم ¦١٢\u066b",
        "共¦三百",
        "12%¦",
    ],
)
def test_a_number_that_may_go_on_is_found(marked):
    assert before_open_number(marked.replace("¦", "")) == marked.index("¦")


ANSWERS = [
    'Dr. Lee paid $1,250.50 for it, e.g. by card. "Is that all?" she asked. It was **far too much.** See a.example.',
    "Do this:\n\n1. **Mix** 250 g of flour. Wait.\n2. Bake at `180.5` degrees\n3. Cool it\n\n## Notes\n\nIt keeps.",
    "Our plans are these.\n\n" + TABLE + "| Pro | $1,250.50 |\n| Max | $12,000 |\n\nAsk us.",
    "Try this one.\n\n```python\ndef area(r):\n    return 3.14 * r**2\n\nprint(area(12))\n```\n\nIt prints 452.16.",
    "下雨了。订单1234的价格是56.78元。他说「走吧。」我们就走了。",
]


@pytest.mark.parametrize("answer", ANSWERS, ids=range(len(ANSWERS)))
def test_a_stream_broken_off_anywhere_ends_at_a_place(answer):
    sent = 0
    for text in (answer[:length] for length in range(len(answer) + 1)):
        assert releasable(text) >= sent
        sent = releasable(text)
        if (found := ending(text, sent)) is None:
            assert not sent
            continue
        kept = text[: found.length]
        assert sent <= found.length <= len(text) and kept == kept.rstrip()
        assert found.place != "word" or not any(mark in kept for mark in ("card.", "flour.", "these.", "one.", "。"))
        assert not markdown.closing(kept + found.closing) and ("```" in kept or kept.count("**") % 2 == 0)
        assert before_open_number(answer[: found.length + 1]) >= found.length or not answer[found.length].isdigit()


def test_any_text_has_a_valid_ending():
    pieces = [*"`*|#-.!。 \n\n\r>1a我่\\\ud83d", "```", "~~~", "**", "Dr", " word", "1. ", "\u00a0"]
    rng = random.Random(1)
    for _ in range(3000):
        text = "".join(rng.choices(pieces, k=rng.randrange(1, 40)))
        sent = rng.randint(1, len(text))
        assert sent <= ending(text, sent).length <= len(text), ascii(text)
        if released := releasable(text):
            assert ending(text, released).length >= released, ascii(text)
