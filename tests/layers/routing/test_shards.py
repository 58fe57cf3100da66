"""Run with -s for the figures."""

import asyncio
from random import Random
from urllib.parse import parse_qsl

import pytest
from pytest import approx

from tests.support.rig import Rig, one_stage
from tests.support.traffic import by_host, host, p99, poisson
from tests.support.upstreams import answers, breaks, hangs
from tests.support.virtual_time import pause

COLLECTION = "/p/s/collections/c"
QUERY, NEAR = f"{COLLECTION}/points/query", {"query": [1.0, 0.0]}
FORM = "application/x-www-form-urlencoded"
SPARSE = {"indices": [1], "values": [1.0]}
SCORES = [{1: 0.9, 2: 0.4, 3: 0.8}, {4: 0.7, 5: 0.1, 6: 0.2}]


def collection(scores, distance="Cosine", after=10):
    async def handler(seen):
        if seen.request.method == "GET":
            vectors = {"": {"distance": distance}, "near": {"distance": "Euclid"}}
            sparse = {"words": {}, "rare": {"modifier": "idf"}}
            return seen.send({"result": {"config": {"params": {"vectors": vectors, "sparse_vectors": sparse}}}})
        await pause(after() if callable(after) else after)
        ranked = sorted(scores, key=scores.get, reverse=distance == "Cosine")
        points = [{"id": each, "score": scores[each]} for each in ranked[seen.json["offset"] :][: seen.json["limit"]]]
        return seen.send({"result": {"points": points} if "query" in seen.url else points, "time": 0.01})

    return handler


def sharded(handlers, kind="qdrant", budget_ms=200, stage=None, **upstream):
    plan = one_stage(kind, budget_ms, **stage or {})
    names = [f"s{number}" for number in range(len(handlers))]
    plan["upstreams"]["u"] = {"kind": kind, "shards": [{"urls": f"http://{name}"} for name in names], **upstream}
    return Rig(plan, by_host(**dict(zip(names, handlers, strict=True))))


def ids(got):
    result = got.json["result"]
    return [point["id"] for point in (result["points"] if isinstance(result, dict) else result)]


@pytest.mark.parametrize(("distance", "expected"), [("Cosine", [3, 4, 2]), ("Euclid", [6, 2, 4])])
@pytest.mark.parametrize(("verb", "body"), [("query", NEAR), ("search", {"vector": [1.0, 0.0]})])
async def test_limit_and_offset_apply_to_the_whole_in_the_collections_order(distance, expected, verb, body):
    rig = sharded([collection(scores, distance) for scores in SCORES])
    for _ in range(2):
        got = await rig.call(f"{COLLECTION}/points/{verb}", body | {"limit": 3, "offset": 1}, headers={"api-key": "k"})
        assert (got.outcome, ids(got), got.took) == ("ok", expected, approx(10))
    (lookup,) = (seen for seen in rig.seen if seen.request.method == "GET")
    assert lookup.header("api-key") == "k" and [each["upstream"] for each in rig.last_line["attempts"]] == [
        "u/1",
        "u/2",
    ]


@pytest.mark.parametrize(
    ("body", "best"),
    [
        (NEAR | {"using": "near"}, 5),
        ({"query": SPARSE, "using": "words"}, 1),
        ({"query": {"recommend": {"positive": [[1.0, 0.0]]}}, "using": "near"}, 5),
        ({"query": {"recommend": {"positive": [[1.0, 0.0]], "strategy": "best_score"}}, "using": "near"}, 1),
        ({"query": {"context": [{"positive": [1, 0], "negative": [0, 1]}]}, "using": "near"}, 1),
        ({"query": {"nearest": [1, 0]}, "prefetch": {"query": {"fusion": "rrf"}}}, 1),
    ],
)
async def test_each_kind_of_query_has_its_own_order(body, best):
    assert ids(await sharded([collection(scores) for scores in SCORES]).call(QUERY, body))[0] == best


async def test_a_point_on_two_shards_comes_once_and_a_planned_order_needs_no_lookup():
    rig = sharded([collection({1: 0.9, "1": 0.9, 2: 0.7}), collection({1: 0.9, 2: 0.8})], order="desc")
    assert ids(await rig.call(QUERY, NEAR)) == [1, "1", 2, 2] and len(rig.seen) == 2


@pytest.mark.parametrize(
    ("query", "using", "best"),
    [({"text": "a", "model": "bm25"}, "words", 1), ({"nearest": {"text": "a"}}, "rare", 1), ({"text": "a"}, "near", 5)],
)
async def test_a_text_is_ordered_as_the_vector_that_it_becomes(query, using, best):
    rig = sharded([collection(scores) for scores in SCORES], order="asc")
    assert ids(await rig.call(QUERY, {"query": query, "using": using}))[0] == best


async def test_an_unknown_vector_is_not_ordered_by_the_unnamed_ones_metric():
    def handler(seen):
        about = {"result": {"config": {"params": {"vectors": {"distance": "Euclid"}}}}}
        return (answers(about) if seen.request.method == "GET" else collection({1: 1}))(seen)

    rig = sharded([handler] * 2)
    assert (await rig.call(QUERY, {"query": SPARSE, "using": "new"})).status == 502


async def test_a_collections_counts_are_those_of_all_shards_and_other_reads_name_their_shard():
    def described(status, points):
        index = {"city": {"data_type": "keyword", "points": points - 1}}
        return {"result": {"status": status, "points_count": points, "payload_schema": index, "config": {"n": 1}}}

    rig = sharded([answers(described("green", 10)), answers(described("yellow", 5))])
    expected = described("yellow", 15)
    expected["result"]["payload_schema"]["city"]["points"] = 13
    assert (await rig.call(COLLECTION, method="GET")).json == expected
    assert (await rig.call(f"{COLLECTION}/snapshots", method="GET")).json["x_budget"] == {"shard": "u/1"}


async def test_a_merged_answer_is_as_private_as_any_part():
    async def private(seen):
        seen.send([{"score": 1}], cache_control="private")

    rig = sharded([answers([]), private], "http", merge={}, stage={"cache": {"ttl_s": 9}})
    assert [(await rig.call("/p/s/x", method="GET")).outcome for _ in range(2)] == ["ok", "ok"]


@pytest.mark.parametrize(
    ("verb", "body"),
    [
        ("query", {"query": SPARSE}),
        ("query", {"query": {"nearest": SPARSE}}),
        ("search", {"vector": {"vector": SPARSE}}),
    ],
)
async def test_a_planned_order_does_not_reverse_a_sparse_query(verb, body):
    rig = sharded(list(map(collection, SCORES)), order="asc")
    assert ids(await rig.call(f"{COLLECTION}/points/{verb}", body))[:3] == [1, 3, 4]


async def test_the_order_is_read_from_any_shard_that_tells_and_no_call_waits_to_read_it_again():
    lookup = answers(status=503)

    def quickest(seen):
        return (lookup if seen.request.method == "GET" else collection(SCORES[0], after=5))(seen)

    rig = sharded([quickest, collection(SCORES[1])])
    assert ids(await rig.call(QUERY, NEAR))[0] == 1
    lookup = hangs
    await pause(61_000)
    got = await rig.call(QUERY, NEAR)
    assert (got.outcome, got.took) == ("ok", approx(10)) and sum(seen.request.method == "GET" for seen in rig.seen) == 3


async def test_a_hurried_call_gets_its_own_partial_answer_and_does_not_wait_for_an_identical_call():
    rig = sharded([hangs, collection({1: 1})], min_shards=1, order="desc", stage={"cache": {}})
    results = await asyncio.gather(*(rig.call(QUERY, NEAR, left=left) for left in (200, 100)))
    assert [got.outcome for got in results] == ["partial", "partial"]


async def test_an_order_that_cannot_be_read_is_an_error_and_not_a_guess():
    rig = sharded(
        [lambda seen: (answers(status=403) if seen.request.method == "GET" else collection({1: 1}))(seen)] * 2
    )
    got = await rig.call(QUERY, NEAR)
    assert got.status == 502 and "Set `order`" in got.json["status"]["error"]


@pytest.mark.parametrize(
    ("method", "route", "body", "words"),
    [
        ("PUT", "/points", {"points": []}, "a write"),
        ("POST", "/points/delete", {}, "a write"),
        *(
            ("POST", route, {}, "only /points/query")
            for route in ("/points/scroll", "/points/count", "/points/query/groups")
        ),
        ("POST", "/points/query", {}, "no `query`"),
        ("POST", "/points/query", b"[", "not an uncompressed JSON"),
        ("POST", "/points/query", {"query": 7}, "by its id"),
        ("POST", "/points/query", {"query": {"recommend": {"positive": [[1.0], "a-uuid"]}}}, "by its id"),
        ("POST", "/points/query", NEAR | {"prefetch": [{"query": {"nearest": 7}}]}, "by its id"),
        ("POST", "/points/query", {"query": {"rrf": {}}}, "fused"),
        ("POST", "/points/query", {"query": {"nearest": [1.0], "mmr": {}}}, "MMR"),
        ("POST", "/points/query", NEAR | {"using": "rare"}, "IDF"),
        ("POST", "/points/query", NEAR | {"limit": -1}, "whole number"),
        ("POST", "/points/query/batch", {"searches": [NEAR, {"query": {"sample": "random"}}]}, "random sample"),
        ("POST", "/points/query", {"query": {"a_later_kind": "tide"}}, "a_later_kind"),
    ],
)
async def test_what_cannot_be_merged_is_refused_with_the_reason(method, route, body, words):
    rig = sharded([collection(scores) for scores in SCORES], stage={"fallback": ["skip"]})
    got = await rig.call(COLLECTION + route, body, method=method)
    assert (got.status, got.outcome) == (400, "rejected") and words in got.json["status"]["error"]
    assert words == "IDF" or not rig.seen


@pytest.mark.parametrize(("lost", "took"), [(hangs, 197), (breaks, 10), (answers(status=404), 10), (answers([]), 10)])
async def test_enough_shards_make_a_marked_partial_answer_that_is_not_cached(lost, took):
    rig = sharded([lost, *map(collection, SCORES)], min_shards=2, stage={"cache": {"ttl_s": 60}})
    for _ in range(2):
        got = await rig.call(QUERY, NEAR)
        assert (got.status, got.outcome, len(ids(got)), got.took) == (200, "partial", 6, approx(took))
    assert got.json["x_budget"] == {"shards": 3, "missing": ["u/1"]}
    assert got.header("x-budget-decisions") == "shard_missing" and rig.in_flight == 0


@pytest.mark.parametrize(
    ("lost", "status", "took"), [(hangs, 504, 197), (breaks, 502, 0), (answers(status=400), 400, 0)]
)
async def test_too_few_shards_fail_as_soon_as_that_is_known(lost, status, took):
    rig = sharded([collection({1: 1}, after=50), lost], order="desc")
    got = await rig.call(QUERY, NEAR)
    assert (got.status, got.took, rig.in_flight) == (status, approx(took), 0)


async def test_partial_false_asks_for_every_shard():
    rig = sharded([collection({1: 1}), breaks], min_shards=1, stage={"partial": False, "fallback": ["skip"]})
    assert (await rig.call(QUERY, NEAR)).outcome == "skipped"


async def test_a_dead_shard_opens_only_its_own_breaker_and_metadata_comes_from_another():
    rig = sharded([breaks, collection({1: 1})], min_shards=1)
    await poisson(20, 2, lambda _: rig.call(QUERY, NEAR))
    assert [rig.metric("breaker_open", upstream=name) for name in ("u/1", "u/2")] == [1, 0]
    about = await rig.call(COLLECTION, method="GET")
    assert about.status == 200 and about.json["x_budget"] == {"shards": 2, "missing": ["u/1"]}


async def test_in_observe_mode_it_waits_for_every_shard():
    rig = sharded([collection({1: 1}), collection({2: 2}, after=900)], min_shards=1, stage={"mode": "observe"})
    got = await rig.call(QUERY, NEAR)
    assert (ids(got), got.took, rig.last_line["would"]) == ([2, 1], approx(900), "timeout")


def hits(*pairs):
    return [{"doc": {"id": name}, "cost": cost} for name, cost in pairs]


@pytest.mark.parametrize(("target", "body", "count"), [("", {"top": {"k": 2}}, 2), ("?top.k=1", b"", 1), ("", {}, 4)])
async def test_kind_http_merges_the_fields_that_the_plan_names(target, body, count):
    handlers = [
        answers({"data": {"hits": each, "total": 7}, "index": "i", "found": 2})
        for each in (hits(("a", 3), ("b", 5)), hits(("a", 2), ("c", 4), ("b", 5)))
    ]
    merge = {"list": "data.hits", "score": "cost", "id": "doc.id", "limit": "top.k", "totals": "data.total"}
    rig = sharded(handlers, "http", merge=merge, order="asc", stage={"idempotent": "/search"})
    got = await rig.call(f"/p/s/search{target}", body)
    data = {"hits": hits(("a", 2), ("a", 3), ("c", 4), ("b", 5))[:count], "total": 14}
    assert got.json == {"data": data, "index": "i", "found": 2, "x_budget": {"first_shard": ["found"]}}
    write = await rig.call("/p/s/documents", body)
    assert write.status == 400 and "may be a write" in write.json["detail"] and len(rig.seen) == 2


def paged(**merge):
    def shard(*scores):
        async def handler(seen):
            asked = dict(parse_qsl(seen.request.query) or parse_qsl(seen.body.decode())) or seen.json
            seen.send([{"score": score} for score in scores[int(asked.get("skip", 0)) :][: int(asked["k"])]])

        return handler

    return sharded([shard(9, 8, 7, 3), shard(6, 5, 4, 2)], "http", merge=merge, stage={"idempotent": "/x"})


@pytest.mark.parametrize(
    ("target", "body"), [("", {"k": 2, "skip": 2, "from": 2024, "page": 1}), ("?skip=2&q=a%20b&k=2", b"")]
)
async def test_a_later_page_of_kind_http_is_a_page_of_the_whole(target, body):
    rig, form = paged(limit="k", offset="skip", not_paging=["from", "page=1"]), {"content-type": FORM}
    assert (await rig.call("/p/s/x", b"k=2&skip=2", headers=form)).json == [{"score": 7}, {"score": 6}]
    rig.seen.clear()
    assert (await rig.call(f"/p/s/x{target}", body)).json == [{"score": 7}, {"score": 6}]
    assert rig.seen[0].request.query == target[1:].replace("skip=2", "skip=0").replace("k=2", "k=4")


@pytest.mark.parametrize(
    ("offset", "body"),
    [
        *((None, {"k": 2, key: 2}) for key in ("offset", "$skip", "from", "page[number]", "startAt", "nextToken")),
        (None, {"k": 2, "params": {"offset": "2"}}),
        *(("skip", {"k": 2} | more) for more in ({"page": 2}, {"search_after": [1]}, {"cursor": "a"}, {"skip": -1})),
        ("skip", {"skip": 2}),
    ],
)
async def test_any_other_later_page_is_refused(offset, body):
    rig = paged(limit="k", offset=offset)
    assert (await rig.call("/p/s/x", body)).json["code"] == "not_mergeable" and not rig.seen
    assert (
        await rig.call("/p/s/x", {"k": 1, "skip": 0, "cursor": "", "page_size": 9, "filter": {"from": 1999}})
    ).status == 200


@pytest.mark.parametrize("method", ["PUT", "PATCH", "DELETE"])
async def test_a_write_that_is_safe_to_repeat_still_does_not_go_to_every_shard(method):
    rig = sharded([answers([])] * 2, "http", merge={}, stage={"idempotent": True})
    assert (await rig.call("/p/s/documents/1", {}, method=method)).status == 400 and not rig.seen


async def test_kind_http_may_answer_with_a_bare_list_or_with_null_for_none():
    rig = sharded([answers(b"null"), answers([{"score": 1}]), answers([{"score": 2}])], "http", merge={})
    assert (await rig.call("/p/s/x", method="GET")).json == [{"score": 2}, {"score": 1}]


async def test_five_shards_are_hedged_one_by_one():
    shapes = [(40, 5), (45, 5), (38, 8), (40, 5), (45, 5)]

    async def measured(hedge):
        rng = Random(1)

        def handler(seen):
            took_ms = rng.gauss(*shapes[int(host(seen)[1])]) + 300 * (rng.random() < 0.01)
            return collection({1: 1}, after=took_ms)(seen)

        plan = one_stage("qdrant", 1000, hedge=hedge)
        shards = [{"urls": [f"http://s{number}{replica}" for replica in "ab"]} for number in range(5)]
        plan["upstreams"]["u"] = {"kind": "qdrant", "shards": shards, "order": "desc"}
        rig = Rig(plan, handler)
        results = await poisson(100, 30 if hedge else 10, lambda _: rig.call(QUERY, NEAR))
        return p99(results), len(rig.seen) / len(results) / 5 - 1

    (before, _), (after, extra) = await measured(False), await measured(True)
    print(
        f"\nfive shards: p99 {before:.0f} ms to {after:.0f} ms, {before / after:.2f} times, for {extra:.1%} extra load"
    )
    assert before == approx(347, abs=5) and before / after >= 3.4 and extra <= 0.06
