from pathlib import Path

import pytest

from gateway.plan.loading.load import load
from gateway.plan.problems import PlanError

KEYS = {"path": "/classify", "request": "{input: '{text}'}", "verdict": "a.0", "above": "0.5"}


def read(*, stage="", safety="upstream: c", kind="openai", called="safety", **changes):
    guard = ", ".join(f"{key}: {value}" for key, value in ({"stage": called} | KEYS | changes).items() if value)
    text = f"""
upstreams: {{u: {{kind: {kind}, urls: 'http://u:8000'}}, c: {{kind: openai, urls: 'http://c'}}}}
pipelines:
  p:
    budget_ms: 1000
    stages:
      - {{name: s, upstream: u, budget_ms: 500, guard: {f"{{{guard}}}" if guard else ""}, {stage}}}
      - {{name: safety, budget_ms: 100, {safety}}}
"""
    return load(Path("plan.yaml"), {}, text=text)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"stage": "grpc_port: 9000", "kind": "triton"}, "over gRPC would not be checked"),
        ({"kind": "http"}, "cannot read the answers of kind http"),
        ({"safety": "owner: me"}, "has no upstream"),
        ({"safety": "upstream: c, after: []"}, "no time is kept"),
        ({"safety": "upstream: c, mode: observe"}, "no time limit"),
        ({"request": "{input: {text}}"}, "with quotes"),
        ({"request": "{input: '{txt}'}"}, "nothing would be checked"),
        ({"request": "{input: '{{text}}'}"}, "not a placeholder"),
        ({"request": "{input: '{ Prompt } {text}'}"}, "not a placeholder"),
        ({"request": "{input: '{promt} {text}'}"}, "not a placeholder"),
        ({"refusal": "''"}, "is empty"),
        ({"safety": "upstream: c, optional: true"}, "is optional"),
        ({"verdict": "a..b"}, "not a path"),
        ({"above": ""}, "either `above`"),
        ({"above": ".nan"}, "above"),
        ({"matches": "unsafe"}, "either `above`"),
        ({"above": "", "matches": "'('"}, "not a regular expression"),
        ({"above": "", "matches": "'unsafe|'"}, "would match any verdict"),
        ({"called": "safty"}, "Did you mean 'safety'"),
        ({"called": "s"}, "no other stage"),
        (dict.fromkeys(("called", *KEYS), ""), "`guard` is blank"),
    ],
)
def test_a_guard_that_could_not_work_is_refused(changes, words):
    with pytest.raises(PlanError, match=words):
        read(**changes)


@pytest.mark.parametrize("path", ["data.0.probs.1", "'data[0].probs[1]'", "'$.data[0].probs[1]'", ".data.0.probs.1"])
def test_a_verdicts_path_is_read_as_people_write_it(path):
    plan, warnings, *_ = read(verdict=path)
    assert plan.pipelines["p"].stages[0].guard.verdict == "data.0.probs.1" and not warnings


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"safety": "upstream: c, fallback: [skip]"}, "is no verdict"), ({"stage": "mode: observe"}, "changes nothing")],
)
def test_warnings(changes, words):
    (warning,) = read(**changes).warnings
    assert words in warning.cause
