import pytest

from gateway.plan.loading.editing import PlanText

HEAD = "x-base: &base {upstream: u, max_ms: &most 900}\npipelines:\n  p:\n    stages:\n"
TIMES = {"budget_ms": 80, "min_ms": 12.5, "tokens.ttft_ms": 9}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "    - name: s  # é\n      budget_ms: 1.5s   # why\n      model: ${M:-a}\n",
            "    - name: s  # é\n      budget_ms: 80     # why\n      min_ms: 12.5\n"
            "      tokens: {ttft_ms: 9}\n      model: ${M:-a}\n",
        ),
        (
            "    - {name: s, model: ${M}, tokens: {}}",
            "    - {name: s, budget_ms: 80, min_ms: 12.5, model: ${M}, tokens: {ttft_ms: 9}}",
        ),
        (
            "    - <<: *base\n      name: s\n      min_ms:\n      tokens:\n        min: 4\n",
            "    - <<: *base\n      name: s\n      budget_ms: 80\n      min_ms: 12.5\n"
            "      tokens:\n        ttft_ms: 9\n        min: 4\n",
        ),
        (
            '    - tokens: true\n      name: "s"',
            '    - tokens: {ttft_ms: 9}\n      name: "s"\n      budget_ms: 80\n      min_ms: 12.5',
        ),
    ],
)
def test_only_the_times_change(before, after, newline):
    text = PlanText((HEAD + before).replace("\n", newline))
    assert all(text.can_set("p", 0, key) for key in TIMES)
    text.set("p", 0, TIMES)
    assert text.text == (HEAD + after).replace("\n", newline)


def test_json_stays_json():
    text = PlanText('{"pipelines": {"p": {"stages": [{"name": "s"}]}}}')
    text.set("p", 0, TIMES)
    assert text.text.endswith('[{"name": "s", "budget_ms": 80, "min_ms": 12.5, "tokens": {"ttft_ms": 9}}]}}}')


@pytest.mark.parametrize(
    "stages",
    [
        "    - {name: s, max_ms: ${MOST:-900}}",
        "    - {name: s, max_ms: *most}",
        "    - &s {name: s}\n    - {<<: *s, name: t}",
        "    - {<<: {max_ms: ${MOST}}, name: s}",
    ],
)
def test_a_variable_or_a_shared_value_is_left_alone(stages):
    assert not PlanText(HEAD + stages).can_set("p", 0, "max_ms")


def test_a_variable_that_switches_a_block_is_left_alone():
    assert not PlanText(HEAD + "    - {name: s, tokens: ${FITS:-true}}").can_set("p", 0, "tokens.ttft_ms")
