"""Which replica gets a generation that the gateway has to send a second time."""

from tests.support.rig import GENERATE, Rig, one_stage
from tests.support.traffic import TWO, by_host, host
from tests.support.upstreams import CHAT, STREAM, TOOLS, Llm, chunk, streams, twin, unreachable, words


def actions(rig):
    return [decision["action"] for decision in rig.last_line["decisions"]]


async def test_another_replica_answers_if_the_first_has_gone_by_then():
    rig = Rig(
        one_stage("openai", 1000, upstream=TWO), by_host(a=twin(streams(*words("a")), unreachable), b=Llm(length=5))
    )
    got = await rig.call(GENERATE, CHAT)
    assert (got.outcome, got.words, actions(rig)) == ("ok", 5, ["unstream", "failover"]) and rig.in_flight == 0


async def test_but_an_assembled_answer_that_has_all_of_its_text_stands():
    without_usage = streams(*words("a"), chunk({}, "stop"), "[DONE]")
    rig = Rig(one_stage("openai", 1000, upstream=TWO), by_host(a=twin(without_usage, unreachable), b=Llm()))
    got = await rig.call(GENERATE, CHAT)
    assert (got.outcome, actions(rig)) == ("ok", ["unstream", "restore"])


async def test_a_last_call_goes_to_the_same_replica_without_its_tools():
    tool_call = chunk({"tool_calls": [{"index": 0, "id": "1", "function": {"name": "f", "arguments": "{}"}}]})

    def server(seen):
        return (streams(tool_call, "[DONE]") if "tools" in seen.json else Llm(length=5))(seen)

    rig = Rig(one_stage("openai", 1000, upstream=TWO, last_call_ms=2000), server)
    got = await rig.call(GENERATE, STREAM | {"tools": TOOLS})
    assert (got.words, [host(seen) for seen in rig.seen]) == (5, ["a", "a"])
    assert [attempt.get("error") for attempt in rig.last_line["attempts"]] == ["error", None]
