"""Responses that a server has stored."""

import asyncio

import pytest

from tests.support.rig import Rig, one_stage
from tests.support.traffic import THREE, TWO, by_host, host, hosts, with_spare
from tests.support.upstreams import answers, hangs, streams, unreachable
from tests.support.virtual_time import pause

RESPONSES, ASK = "/p/s/v1/responses", {"model": "m", "input": "hello"}


class Servers:
    """Each knows only the responses that it has written."""

    def __init__(self, denial=404):
        self.homes, self._denial = {}, denial

    async def __call__(self, seen):
        await pause(5)
        named = seen.json.get("previous_response_id") if seen.body else seen.url.partition("/responses/")[2]
        if named and self.homes.get(named) != host(seen):
            return seen.send({"error": {"message": f"No response {named}."}}, self._denial)
        self.homes[name := f"resp_{len(self.homes)}"] = host(seen)
        return seen.send({"id": name, "object": "response", "status": "completed", "output": []})


def follow_up(got):
    return ASK | {"previous_response_id": got.json["id"]}


@pytest.mark.parametrize("mode", ["enforce", "observe"])
@pytest.mark.parametrize("denial", [400, 404])
async def test_a_follow_up_reaches_its_replica_through_any_gateway_and_at_once_through_its_own(mode, denial):
    servers = Servers(denial)
    own, other = (Rig(one_stage("openai", 500, mode=mode, upstream=THREE), servers) for _ in range(2))
    firsts = await asyncio.gather(*(own.call(RESPONSES, ASK) for _ in range(9)))
    assert len(set(servers.homes.values())) > 1
    for first in firsts:
        before = len(own.seen)
        assert (await own.call(RESPONSES, follow_up(first))).status == 200 and len(own.seen) == before + 1
        assert (await other.call(f"{RESPONSES}/{first.json['id']}", method="GET")).status == 200
    third = Rig(one_stage("openai", 500, mode=mode, upstream=THREE), servers)
    assert {(await third.call(RESPONSES, follow_up(first))).status for first in firsts} == {200}


async def test_an_id_that_nobody_knows_is_the_callers_404_unless_a_replica_could_not_be_asked():
    rig, body = Rig(one_stage("openai", 500, upstream=THREE), Servers()), ASK | {"previous_response_id": "resp_x"}
    assert (await rig.call(RESPONSES, body)).status == 404 and hosts(rig.seen) == {"a": 1, "b": 1, "c": 1}
    rig.upstream.handler = by_host(a=Servers(), b=unreachable, c=Servers())
    assert (await rig.call(RESPONSES, body)).status == 502


async def test_a_fallback_upstreams_response_is_followed_up_there():
    servers = Servers()
    rig = Rig(with_spare(one_stage("openai", 500, fallback=[{"upstream": "spare"}])), by_host(u=hangs, spare=servers))
    first = await rig.call(RESPONSES, ASK)
    rig.upstream.handler = servers
    second, fetched = await rig.call(RESPONSES, follow_up(first)), await rig.call(f"{RESPONSES}/resp_0", method="GET")
    assert [(got.status, got.outcome) for got in (first, second, fetched)] == [(200, "fallback")] * 2 + [(200, "ok")]


@pytest.mark.parametrize(("primary", "status"), [(Servers(), 404), (unreachable, 502)])
async def test_a_fallback_upstream_that_stores_nothing_is_not_given_a_follow_up(primary, status):
    def forgetful(seen):
        return answers(status=404 if seen.request.method == "GET" else 200)(seen)

    plan = with_spare(one_stage("openai", 500, fallback=[{"upstream": "spare"}]))
    rig = Rig(plan, by_host(u=primary, spare=forgetful))
    assert (await rig.call(RESPONSES, ASK | {"previous_response_id": "resp_x"})).status == status


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("writes", [False, True])
async def test_a_response_that_the_gateway_has_cut_or_written_says_that_it_is_not_stored(stream, writes):
    created = {"type": "response.created", "response": {"id": "resp_1", "store": True}}
    word = {"type": "response.output_text.delta", "delta": "word "}
    plan = one_stage("openai", 200, fallback=[{"static": {"text": "Sorry."}}])
    got = await Rig(plan, streams(created, *[word] * 99) if writes else hangs).call(RESPONSES, ASK | {"stream": stream})
    assert (got.events[-1]["response"] if stream else got.json)["store"] is False


@pytest.mark.parametrize("status", [429, 503])
async def test_a_busy_replica_does_not_hide_the_one_that_has_it(status):
    servers, body = Servers(), ASK | {"previous_response_id": "resp_x"}
    rig = Rig(one_stage("openai", 500, upstream=THREE), by_host(a=answers(status=status), b=servers, c=servers))
    assert (await rig.call(RESPONSES, body)).status == status
    servers.homes["resp_x"] = "c"
    assert (await rig.call(RESPONSES, body)).status == 200


async def test_a_failed_replica_hides_nothing_from_a_read_but_a_write_is_not_sent_again():
    servers = Servers()
    servers.homes["resp_x"] = "c"
    rig = Rig(one_stage("openai", 500, upstream=THREE), by_host(a=answers(status=500), b=servers, c=servers))
    assert (await rig.call(RESPONSES, ASK | {"previous_response_id": "resp_x"})).status == 500
    assert hosts(rig.seen)["c"] == 0
    assert (await rig.call(f"{RESPONSES}/resp_x", method="GET")).status == 200


async def test_a_large_part_reaches_the_replica_of_its_upload():
    rig = Rig(one_stage("openai", 500, upstream=TWO), by_host(a=answers(status=404), b=answers()))
    got = await rig.call("/p/s/v1/uploads/u1/parts", b"x" * 2_000_000, headers={"content-type": "multipart/form-data"})
    assert (got.status, len(rig.seen[-1].body)) == (200, 2_000_000)


@pytest.mark.parametrize("request_line", ["DELETE files/f", "GET files/f/content", "POST responses/input_tokens"])
async def test_no_other_side_call_reaches_a_fallback_upstream(request_line):
    method, path = request_line.split()
    rig = Rig(with_spare(one_stage("openai", 500, fallback=[{"upstream": "spare"}])), answers(status=404))
    await rig.call(f"/p/s/v1/{path}", ASK | {"previous_response_id": "resp_x"}, method=method)
    assert [host(seen) for seen in rig.seen] == ["u"]


@pytest.mark.parametrize(("stated", "outcome"), [({}, "ok"), ({"store": False}, "cached")])
async def test_only_a_response_that_is_not_stored_is_cached(stated, outcome):
    rig = Rig(one_stage("openai", 500, cache={"ttl_s": 9}), Servers())
    assert [(await rig.call(RESPONSES, ASK | stated)).outcome for _ in range(2)] == ["ok", outcome]
