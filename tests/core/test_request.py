from dataclasses import fields

import pytest

from gateway.core import Classification, Request
from gateway.protocols.generation.request import Generation
from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.traffic import THREE
from tests.support.upstreams import CHAT, STREAM, Llm


def test_new_headers_leave_every_other_field_as_it_was():
    request = Request(*(object() for each in fields(Request) if each.init))
    request.operation = object()
    edited = request.with_headers([])
    changed = [each.name for each in fields(Request) if getattr(edited, each.name) is not getattr(request, each.name)]
    assert changed == ["headers"]


@pytest.mark.parametrize("body", [CHAT, STREAM])
async def test_a_generation_is_parsed_once_however_many_layers_ask(monkeypatch, body):
    parsed, parse = [], Generation.__init__
    monkeypatch.setattr(Generation, "__init__", lambda self, request: parsed.append(parse(self, request)))
    layers = {"hedge": {}, "retry": {}, "cache": {}, "last_call_ms": 5000, "fallback": "skip"}
    rig = Rig(one_stage("openai", 1000, upstream=THREE | {"max_concurrency": 2}, **layers), Llm(length=5))
    assert (await rig.call(GENERATE, body)).words == 5 and len(parsed) == 1


@pytest.mark.parametrize(
    ("statuses", "name"),
    [
        ((200, 204, 302), "OK"),
        ((400, 401, 404, 413, 422), "CALLER_ERROR"),
        ((408,), "TIMED_OUT"),
        ((429, 503), "OVERLOADED"),
        ((424, 500, 501, 502, 504), "FAILED"),
    ],
)
def test_what_a_status_says_about_its_upstream(statuses, name):
    assert {Classification.of(status).name for status in statuses} == {name}
