"""Run with -s for the figures."""

import asyncio
import struct
from random import Random
from statistics import fmean

import pytest
from pytest import approx

from gateway.core import now
from gateway.layers.batching.batch_concurrency import Sent
from tests.support.rig import Rig, one_stage
from tests.support.tensors import LENGTH, framed, unframed
from tests.support.traffic import TWO, by_host, poisson
from tests.support.upstreams import STREAM, Llm, Workers, answers, breaks, hangs
from tests.support.virtual_time import pause

EMBED, INFER = "/p/s/v1/embeddings", "/p/s/v2/models/m/infer"


def inputs_of(seen):
    given = seen.json["input"]
    return [given] if isinstance(given, str) or isinstance(given[0], int) else given


async def embeds(seen):
    """The vector of an input is that input, in a list, and the results come in reverse."""
    inputs = inputs_of(seen)
    if "bad" in inputs or "fatal" in inputs:
        return seen.send({"error": {"message": f"Not {inputs}."}}, 400 if "bad" in inputs else 500)
    data = [{"index": index, "embedding": [each]} for index, each in enumerate(inputs)]
    return seen.send({"data": data[::-1], "usage": {"prompt_tokens": sum(map(len, inputs))}})


async def echoes(seen):
    head, binary = unframed(seen)
    answer = {"model_name": "m", "outputs": head["inputs"]}
    body, headers = framed(answer, binary)
    seen.send(body, **{LENGTH: headers[LENGTH]}) if binary else seen.send(answer)


def batching(handler=embeds, kind="openai", workers=100, work_ms=20, limit=None, budget_ms=1000, **batch):
    plan = one_stage(kind, budget_ms, batch=batch, upstream={"max_concurrency": limit})
    return Rig(plan, Workers(workers, work_ms, handler))


async def together(rig, requests, path=EMBED):
    """Each request is a body, or a body and more arguments. Four go first, so that the traffic is not thin."""
    for _ in range(4):  # the server is known to take several batches at once
        rig.stacks.limiters.batches_of(rig.stacks.upstreams.replica_sets["u"]).saw_answer(Sent(None, 1, 9, now()), 0.02)
    requests = [each if isinstance(each, tuple) else (each, {}) for each in requests]
    body, more = requests[0]
    leading = asyncio.gather(*(rig.call(path, body, headers=more.get("headers", {})) for _ in range(4)))
    await pause(0.01)
    del rig.seen[:]
    results = await asyncio.gather(*(rig.call(path, body, **more) for body, more in requests))
    await leading
    return results


def vectors(got):
    return [(each["index"], *each["embedding"]) for each in got.json["data"]]


async def test_each_caller_gets_its_own_results_and_its_share_of_the_usage():
    rig = batching()
    results = await together(rig, [{"input": "a"}, {"input": ["bb", "ccc"]}, {"input": ["dddd"]}])
    assert [seen.json for seen in rig.seen] == [{"input": ["a", "bb", "ccc", "dddd"]}]
    assert list(map(vectors, results)) == [[(0, "a")], [(0, "bb"), (1, "ccc")], [(0, "dddd")]]
    assert [got.json["usage"]["prompt_tokens"] for got in results] == [1, 5, 4]
    assert {got.json["x_budget"]["usage"] for got in results} == {"estimated"}
    lines = rig.log.of("call")[-3:]
    assert {(line["batch_size"], line["queue_ms"], len(line["attempts"])) for line in lines} == {(4, 5, 1)}


async def test_a_list_of_numbers_is_one_input():
    rig = batching()
    results = await together(rig, [{"input": [1, 2]}, {"input": [[3], [4]]}])
    assert list(map(vectors, results)) == [[(0, [1, 2])], [(0, [3]), (1, [4])]] and len(rig.seen) == 1


async def test_max_size_counts_inputs_and_a_full_batch_does_not_wait():
    rig = batching(max_size=4)
    results = await together(rig, [{"input": list(text)} for text in ("a", "bcd", "ef", "ghi", "jklmn")])
    assert ["".join(inputs_of(seen)) for seen in rig.seen] == ["abcd", "ef", "ghi", "jklmn"]
    assert {round(got.took) for got in results} == {20}


@pytest.mark.parametrize(
    "other",
    [
        ({"input": "x"}, {"headers": {"authorization": "b"}}),
        ({"input": "x"}, {"headers": {"x-tenant": "b"}}),
        {"input": "x", "dimensions": 8},
        {"input": "x", "encoding_format": "base64"},
        {"input": [7]},
    ],
)
async def test_only_equal_credentials_and_options_share_a_batch(other):
    rig = batching()
    await together(rig, [{"input": "a"}, other, ({"input": "b"}, {"headers": {"x-request-id": "2"}})])
    assert sorted(len(inputs_of(seen)) for seen in rig.seen) == [1, 2]


@pytest.mark.parametrize(("poison", "status"), [("bad", 400), ("fatal", 500)])
async def test_one_bad_input_fails_only_its_caller_and_shows_it_nobody_elses(poison, status):
    rig, texts = batching(), [*"abcde", poison, *"fg"]
    results = await together(rig, [{"input": text} for text in texts])
    failed = results.pop(5)
    assert (failed.status, failed.json["error"]["message"]) == (status, f"Not ['{poison}'].")
    assert [vectors(got) for got in results] == [[(0, text)] for text in "abcdefg"] and len(rig.seen) == 7


async def test_an_input_that_breaks_the_connection_fails_only_its_caller():
    rig = batching(lambda seen: (breaks if "x" in inputs_of(seen) else embeds)(seen))
    results = await together(rig, [{"input": text} for text in "abcxdef"])
    assert [got.status for got in results] == [200, 200, 200, 502, 200, 200, 200]


async def test_a_server_that_fails_everything_gets_no_more_requests_than_without_batches():
    rig = batching(answers(status=500))
    assert {got.status for got in await together(rig, [{"input": "a"}] * 32)} == {500} and len(rig.seen) <= 32


async def test_a_member_is_not_shown_anothers_request_id():
    rig = batching()
    await together(rig, [({"input": "a"}, {"headers": {"x-request-id": name}}) for name in "ab"])
    assert [seen.header("x-request-id") for seen in rig.seen] == [None]


async def test_a_replica_that_hangs_is_ejected_as_it_is_without_batches():
    rig = Rig(one_stage("openai", 300, batch={}, upstream=TWO), by_host(a=Workers(9, 20, embeds), b=hangs))
    await poisson(5, 300, lambda _: rig.call(EMBED, {"input": "a"}))
    assert [each.state for each in rig.stacks.upstreams.replica_sets["u"].members.states.values()] == [
        "ready",
        "ejected",
    ]


async def test_a_batch_preempts_in_time_for_its_most_urgent_member():
    plan = one_stage("openai", 1000, batch={}, priority="high", upstream={"pool": "gpu"})
    plan["upstreams"]["llm"] = {"kind": "openai", "urls": ["http://llm"], "pool": "gpu"}
    plan["pipelines"]["long"] = {"budget_ms": 9000, "stages": [{"name": "s", "upstream": "llm", "budget_ms": 9000}]}
    plan["pools"] = {"gpu": {"max_concurrency": 1, "preempt": True}}
    rig = Rig(plan, by_host(u=Workers(9, 20, embeds), llm=Llm()))
    for _ in range(20):
        await rig.call(EMBED, {"input": "a"})

    async def embed(after_ms, left):
        await pause(after_ms)
        return await rig.call(EMBED, {"input": "a"}, left=left)

    long = rig.call("/long/s/v1/chat/completions", STREAM)
    results = await asyncio.gather(long, embed(200, 1000), embed(210, 1000), embed(220, 200))
    assert [got.status for got in results] == [200] * 4


@pytest.mark.parametrize("status", [401, 429, 503])
async def test_what_is_nobodys_input_is_not_sent_again_and_counts_once(status):
    rig = batching(answers(status=status), max_size=64)
    results = await together(rig, [{"input": "a"}] * 40)
    assert {got.status for got in results} == {status} and len(rig.seen) == 1
    assert rig.metric("breaker_open") == 0


@pytest.mark.parametrize("answer", [{"data": []}, {"data": [{"index": 0}] * 2}, [], b"<html>"])
async def test_an_answer_that_does_not_match_is_never_shared_out(answer):
    rig = batching(lambda seen: (answers(answer) if len(inputs_of(seen)) > 1 else embeds)(seen))
    assert list(map(vectors, await together(rig, [{"input": "a"}, {"input": "b"}]))) == [[(0, "a")], [(0, "b")]]


async def test_it_learns_a_servers_lower_limit():
    rig = batching(lambda seen: (answers(status=400) if len(inputs_of(seen)) > 4 else embeds)(seen), window_ms=50)
    results = await poisson(400, 3, lambda number: rig.call(EMBED, {"input": str(number)}))
    assert [vectors(got) for got in results] == [[(0, str(number))] for number in range(1200)]
    assert max(len(inputs_of(seen)) for seen in rig.seen[-200:]) <= 4


async def test_a_passing_error_is_not_taken_for_a_limit():
    rng = Random(1)
    rig = batching(lambda seen: (answers(status=500) if rng.random() < 0.02 else embeds)(seen), workers=1, limit=1)
    results = await poisson(400, 5, lambda _: rig.call(EMBED, {"input": "a"}))
    assert sum(got.status == 200 for got in results) >= 1995 and len(rig.seen) < 300


@pytest.mark.parametrize("leave_after", [2, 10])
async def test_a_caller_that_leaves_affects_nobody_and_the_last_cancels_the_request(leave_after):
    rig, leaving = batching(), ({"input": "a"}, {"leave_after": leave_after})
    _, stays = await together(rig, [leaving, {"input": "b"}])
    assert vectors(stays) == [(0, "b")] and not rig.seen[0].aborted_at
    await together(rig, [leaving, leaving])
    assert all(seen.aborted_at for seen in rig.seen if len(inputs_of(seen)) == 2) and rig.in_flight == 0


async def test_the_window_closes_early_for_the_most_urgent_and_each_keeps_its_own_deadline():
    rig = batching(window_ms=200)
    for _ in range(10):
        await rig.call(EMBED, {"input": "a"})
    _, urgent = await together(rig, [{"input": "a"}, ({"input": "b"}, {"left": 50})])
    assert (urgent.outcome, urgent.took, len(rig.seen)) == ("ok", approx(40.5), 1)
    patient, hopeless = await together(rig, [{"input": "a"}, ({"input": "b"}, {"left": 10})])
    assert (patient.outcome, hopeless.outcome) == ("ok", "timeout") and hopeless.took <= 10


async def test_thin_traffic_and_a_lone_quick_caller_wait_for_nothing():
    rig = batching(work_ms=1)
    thin = await poisson(10, 30, lambda _: rig.call(EMBED, {"input": "a"}))
    lone = [await rig.call(EMBED, {"input": "a"}) for _ in range(100)]
    assert max(got.took for got in thin + lone) == approx(1)


@pytest.mark.parametrize("rate", [50, 300, 2000])
async def test_while_the_server_has_room_a_call_waits_at_most_the_window(rate):
    rng = Random(1)
    rig = batching(work_ms=lambda seen: (40 + 2 * len(inputs_of(seen))) * rng.lognormvariate(0, 0.2))
    await poisson(rate, 3000 / rate, lambda _: rig.call(EMBED, {"input": "a"}))
    assert max(line["queue_ms"] for line in rig.log.of("call")[1000:]) <= 5.001


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("is_open_loop", [False, True])
async def test_batching_multiplies_the_throughput_of_a_server_that_takes_a_call_at_a_time(limit, is_open_loop):
    """Alone it serves 95 calls a second."""
    rig, done = batching(workers=1, work_ms=lambda seen: 10 + 0.5 * len(inputs_of(seen)), limit=limit), []
    ends_at = now() + 3

    async def call(_=None):
        done.append((await rig.call(EMBED, {"input": "a"})).status == 200 and now() <= ends_at)

    async def caller():
        while now() < ends_at:
            await call()

    await (poisson(900, 3, call) if is_open_loop else asyncio.gather(*(caller() for _ in range(32))))
    print(f"\n{'900 a second' if is_open_loop else '32 callers'}, limit {limit}: {sum(done) / 3 / 95.2:.1f} times")
    assert sum(done) / 3 >= 5 * 95.2


@pytest.mark.parametrize(("workers", "most_ms"), [(1, 200), (2, 120), (4, 80)])
async def test_batches_fill_here_rather_than_wait_at_a_slow_server(workers, most_ms):
    rig = batching(workers=workers, work_ms=lambda seen: 40 + 0.2 * len(inputs_of(seen)))
    settled = (await poisson(300, 6, lambda _: rig.call(EMBED, {"input": "a"})))[900:]
    assert {got.status for got in settled} == {200} and fmean(got.took for got in settled) < most_ms


@pytest.mark.parametrize(("budget_ms", "share"), [(1000, 1), (400, 0.8)])
async def test_with_no_limit_in_the_plan_one_worker_is_not_swamped_at_a_cold_start(budget_ms, share):
    rig = batching(workers=1, work_ms=100, budget_ms=budget_ms)
    results = await poisson(60, 3, lambda _: rig.call(EMBED, {"input": "a"}))
    assert fmean(got.status == 200 for got in results) >= share


async def test_with_no_limit_in_the_plan_an_overload_still_gets_the_servers_capacity():
    rig = batching(workers=1, work_ms=100)
    results = await poisson(600, 5, lambda _: rig.call(EMBED, {"input": "a"}))
    assert sum(got.status == 200 for got in results) >= 0.9 * 5 * 320


async def test_the_default_limit_soon_fits_a_wide_server_and_holds_back_no_other_call():
    rig = batching(work_ms=200, budget_ms=300)
    alone = await asyncio.gather(*(rig.call(EMBED, {"input": "a", "encoding_format": "int8"}) for _ in range(50)))
    results = await poisson(60, 5, lambda _: rig.call(EMBED, {"input": "a"}))
    assert {got.status for got in alone + results[60:]} == {200} and rig.metric("pool_limit", pool="u/batches") > 12


@pytest.mark.parametrize(("inputs", "keys", "stragglers", "sigma"), [(20, 1, 0.02, 0.1), (1, 50, 0, 0.5)])
async def test_the_default_limit_sheds_nothing_for_a_server_that_only_varies(inputs, keys, stragglers, sigma):
    """These calls cannot share batches: they are too large, or their callers differ."""
    rng = Random(1)

    def work_ms(_):
        return 60 * rng.lognormvariate(0, sigma) + 1000 * (rng.random() < stragglers)

    def call(_):
        return rig.call(EMBED, {"input": ["a"] * inputs}, headers={"authorization": rng.randrange(keys)})

    rig = batching(workers=1000, work_ms=work_ms, budget_ms=200)
    assert 503 not in {got.status for got in (await poisson(200, 10, call))[200:]}


@pytest.mark.parametrize("limit", [None, 100])
@pytest.mark.parametrize("workers", [1, 4])
async def test_a_server_that_needs_batches_to_keep_up_recovers_from_a_stall(workers, limit):
    began_at = now()

    def work_ms(seen):
        is_stalled = 2 < now() - began_at < 4
        return 40 + 0.2 * len(inputs_of(seen)) + is_stalled * (began_at + 4 - now()) * 1000

    rig = batching(workers=workers, work_ms=work_ms, limit=limit)
    results = await poisson(200, 8, lambda _: rig.call(EMBED, {"input": "a"}))
    assert 504 in {got.status for got in results[400:600]} and {got.status for got in results[1200:]} == {200}


@pytest.mark.parametrize("limit", [None, 64])
@pytest.mark.parametrize("cause", ["long inputs", "it has become slower"])
async def test_calls_to_a_server_that_is_slow_but_has_no_queue_are_not_held_until_they_fail(cause, limit):
    began_at, rng = now(), Random(1)

    def work_ms(seen):
        is_slow = "long" in inputs_of(seen) if cause == "long inputs" else now() - began_at > 2
        return 200 if is_slow else 30

    plan = one_stage("openai", 300, batch={}, upstream={"max_concurrency": limit})
    rig = Rig(plan, Workers(1000, work_ms, embeds))
    results = await poisson(60, 10, lambda _: rig.call(EMBED, {"input": rng.choice(["a", "long"])}))
    assert {got.status for got in results[300:]} == {200}


async def test_calls_that_never_had_a_chance_are_not_taken_for_a_queue():
    rig = batching(work_ms=40)
    await poisson(300, 1, lambda _: rig.call(EMBED, {"input": "a"}))
    await poisson(300, 1, lambda _: rig.call(EMBED, {"input": "a"}, left=20))
    await poisson(300, 1, lambda _: rig.call(EMBED, {"input": "a"}))
    assert max(line["queue_ms"] for line in rig.log.of("call")[600:]) <= 5.001


def tensor(name, shape, datatype, data=None, size=None):
    given = {"data": data} if size is None else {"parameters": {"binary_data_size": size}}
    return {"name": name, "shape": shape, "datatype": datatype, **given}


def mixed_request(rows, word):
    texts = b"".join(struct.pack("<I", len(word) + row) + word + b"!" * row for row in range(rows))
    numbers = struct.pack(f"<{2 * rows}h", *range(len(word), len(word) + 2 * rows))
    inputs = [
        tensor("TEXT", [rows, 1], "BYTES", size=len(texts)),
        tensor("FLAG", [rows], "BOOL", [True] * rows),
        tensor("PAIR", [rows, 2], "INT16", size=len(numbers)),
    ]
    return {"id": word.decode(), "inputs": inputs}, texts + numbers


async def test_triton_tensors_are_joined_and_split_along_their_first_dimension():
    rig, requests = (
        batching(echoes, "triton"),
        [mixed_request(1, b"a"), mixed_request(3, b"bbb"), mixed_request(2, b"cc")],
    )
    results = await together(rig, [(body, {"headers": h}) for body, h in (framed(*each) for each in requests)], INFER)
    assert [each["shape"] for each in unframed(rig.seen[0])[0]["inputs"]] == [[6, 1], [6], [6, 2]] and len(
        rig.seen
    ) == 1
    expected = [({"model_name": "m", "outputs": head["inputs"], "id": head["id"]}, binary) for head, binary in requests]
    assert list(map(unframed, results)) == expected


async def test_nested_json_is_flattened():
    rig = batching(echoes, "triton")
    bodies = [{"inputs": [tensor("X", [1, 2], "FP32", data)]} for data in ([[1, 2]], [3, 4])]
    assert [got.json["outputs"][0]["data"] for got in await together(rig, bodies, INFER)] == [[1, 2], [3, 4]]
    assert rig.seen[0].json == {"inputs": [tensor("X", [2, 2], "FP32", [1, 2, 3, 4])]}


@pytest.mark.parametrize(
    "odd",
    [
        *({"inputs": [tensor("X", [1, 2], "FP32", data)]} for data in ([1], [1, 2, 3], [[1], 2], "12", None)),
        *({"inputs": [tensor("X", shape, "FP32", [1, 2])]} for shape in ([2, 1], [], [0, 2], [1.0, 2], "12")),
        *({"inputs": inputs} for inputs in ([], None, [None], [tensor("X", [1, 2], "FP32", size=8)])),
        {"inputs": [tensor("X", [1, 2], "FP32", [1, 2]) | {"parameters": {"binary_data_size": None}}]},
        {"inputs": [tensor("X", [1, 2], "FP32", [1, 2])], "parameters": {"sequence_id": 1}},
    ],
)
async def test_a_request_that_could_shift_the_rows_of_others_goes_alone_and_unchanged(odd):
    rig, plain = (
        batching(lambda seen: answers(status=400)(seen) if seen.json == odd else echoes(seen), "triton"),
        {"inputs": [tensor("X", [1, 2], "FP32", [5, 6])]},
    )
    results = await together(rig, [plain, odd, plain], INFER)
    assert [got.status for got in results] == [200, 400, 200] and len(rig.seen) == 2


@pytest.mark.parametrize(
    "inputs",
    [
        [tensor("X", [1] * 9, "FP32", [1])],
        [tensor(f"X{number}", [1], "FP32", [1]) for number in range(65)],
        [tensor(f"X{number}", [2000], "FP32", [1] * 2000) for number in range(5)],
    ],
)
async def test_a_request_that_would_take_long_to_take_apart_goes_alone(inputs):
    rig = batching(echoes, "triton", max_size=4096)
    await together(rig, [{"inputs": inputs}] * 2, INFER)
    assert [seen.json["inputs"] for seen in rig.seen] == [inputs] * 2
