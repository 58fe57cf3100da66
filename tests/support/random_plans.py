"""Seeded mixes of layers, upstream faults and callers."""

from tests.support.rig import one_stage
from tests.support.traffic import THREE, with_spare
from tests.support.upstreams import CHAT, STREAM, Llm, answers, breaks, chunk, hangs, streams, unreachable

BUDGET_MS = 300
WRITE = ("unknown", {})
EMBED = ("embeddings", {"input": "a"})
WORD = chunk({"content": "Hi"})
STEPS = [{"upstream": "spare"}, {"upstream": "spare", "model": "x"}, "cache", "skip", {"static": {"text": "Sorry."}}]


def random_plan(rng):
    options = {
        "hedge": [None, {}, {"after_ms": 10, "max_extra": 1}],
        "retry": [None, {}, {"attempts": 4}],
        "breaker": [False, {}, {"window_s": 0.3, "min_calls": 4, "open_s": 0.2}],
        "cache": [None, None, {}, {"ttl_s": 0.2}],
        "first_token_ms": [None, None, 50],
        "idle_ms": [None, None, 50],
        "partial": [True, True, False],
        "tokens": [True, False, {"ms_per_token": 10, "ttft_ms": 100, "min": 5}],
        "batch": [None, {}, {"window_ms": 30, "max_size": 3}],
        "upstream": [{}, THREE],
        "finish": [None, {}, {"notice": " [cut]", "brief": "Use {words} words."}],
    }
    stage = {key: rng.choice(values) for key, values in options.items()}
    pool = {"max_concurrency": rng.choice([1, 3, "auto"]), "preempt": True, "max_queue": rng.choice([0, 2, 100])}
    limited = rng.choice([{}, {"pool": "gpu"}, {"pool": "gpu", "forward": "priority"}])
    stage["upstream"] = stage["upstream"] | limited
    plan = one_stage("openai", BUDGET_MS, fallback=rng.sample(STEPS, rng.randint(0, 4)), **stage)
    return with_spare(plan, **rng.choice([{}, limited])) | {"pools": {"gpu": pool}}


def random_upstream(rng):
    # Times are multiples of 10 ms so that events often fall on the same instant.
    def healthy(seen):
        wait = 10 * rng.randint(0, 30 if rng.random() < 0.3 else 4)
        is_chat = seen.url.endswith("completions")
        return (Llm(ttft=wait, length=rng.choice([1, 5, 500])) if is_chat else answers(after=wait))(seen)

    faults = [
        *(hangs, breaks, unreachable, streams(then=hangs), streams(WORD, then=breaks), streams(WORD, then=hangs)),
        *(answers(after=20, status=status) for status in (400, 429, 500, 503)),
        streams({"error": {"code": 500}}),
    ]
    fault_share = rng.choice([0.05, 0.3, 0.8])
    return lambda seen: (rng.choice(faults) if rng.random() < fault_share else healthy)(seen)


async def random_call(rig, rng, number):
    """Returns what the caller got, the time that it stated, and when it left."""
    route, body = rng.choice([("chat/completions", CHAT), ("chat/completions", STREAM), *[EMBED] * 2, WRITE])
    left = rng.choice([None, None, 0, 20, 100])
    leave_after = rng.choice([None, None, None, 10 * rng.randint(0, 30)])
    seed = number if (route, body) == WRITE else rng.randrange(3)
    headers = {"x-budget-priority": rng.choice([None, None, "low"])}
    got = await rig.call(f"/p/s/v1/{route}", body | {"seed": seed}, left=left, leave_after=leave_after, headers=headers)
    return got, left, leave_after
