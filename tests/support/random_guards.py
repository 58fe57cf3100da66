"""Seeded mixes of guarded plans, writers, classifiers and callers."""

import asyncio
import contextlib

from tests.support.apis import APIS, Speaker
from tests.support.guarded import Classifier, both, guarded_plan
from tests.support.rig import Rig
from tests.support.traffic import THREE, with_spare
from tests.support.upstreams import answers, breaks, hangs
from tests.support.virtual_time import pause

STEPS = [{"upstream": "spare"}, "cache", {"static": {"text": "Sorry."}}]


def random_plan(rng, kind):
    options = {
        "until": ["end", "end", "first_token"],
        "finish": [None, {}, {"notice": " [cut]"}],
        "partial": [True, True, False],
        "cache": [None, {}, {"ttl_s": 60}],
        "hedge": [None, {"after_ms": 10, "max_extra": 1}],
        "retry": [None, {}],
        "idle_ms": [None, 100],
        "upstream": [{}, THREE, {"max_concurrency": 1}],
        "guard": [{}, {"input": True}, {"max_bytes": 100}],
        "safety": [{}, {"retry": {}, "hedge": {"after_ms": 20, "max_extra": 1}}, {"cache": {"ttl_s": 60}}],
        "pipeline": [{}, {"borrow": True}],
    }
    keys = {key: rng.choice(values) for key, values in options.items()}
    return with_spare(guarded_plan(1000, kind=kind, fallback=rng.sample(STEPS, rng.randint(0, 2)), **keys))


def random_writer(rng, api, tokens):
    """It divides its bytes anywhere, and may break off or stall."""

    async def handler(seen):
        write, rest, stalls = seen.write, bytearray(), rng.random() < 0.1

        def write_in_parts(chunk):
            is_end = not (isinstance(chunk, bytes) and chunk)
            rest.extend(b"" if is_end else chunk)
            while rest and (is_end or rng.random() < 0.7):
                write(bytes(rest[: (size := rng.choice([1, 30, 9000]))]))
                del rest[:size]
            if is_end:
                write(chunk)

        seen.write = write_in_parts
        speaker = Speaker(api, tokens, breaks_at=rng.choice([None, None, None, rng.randrange(len(tokens))]))
        if api == "generate" or seen.json.get("stream"):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0.1 if stalls else None):
                    await speaker(seen)
            if stalls:
                await pause(3_600_000)
        else:
            await answers({"choices": [{"message": {"content": "".join(tokens)}}]}, after=rng.choice([10, 700]))(seen)

    return handler


def random_classifier(rng, tokens):
    forbidden = rng.choice(["\0", "\0", rng.choice(tokens).strip(" .\n")])
    classifier = Classifier(forbidden, lambda: rng.choice([0, 10, 10, 30, 100, 190]))
    faults, share = [hangs, breaks, answers(status=500), answers({"data": []})], rng.choice([0, 0, 0.1, 0.5])
    return classifier, lambda seen: (rng.choice(faults) if rng.random() < share else classifier)(seen)


async def random_guarded_calls(rng):
    """Makes four calls, whose tokens are q0000, q0001 and so on. Returns the rig and its classifier."""
    api, marks = rng.choice(list(APIS)), rng.choice([[""], ["", "", "", ".", "\n"]])
    tokens = [f" q{n:04}{rng.choice(marks)}" for n in range(rng.choice([1, 8, 40, 200]))]
    (classifier, judge), plan = random_classifier(rng, tokens), random_plan(rng, APIS[api].kind)
    rig = Rig(plan, both(judge, random_writer(rng, api, tokens)))

    async def call():
        _, path, body = APIS[api].request(rng.random() < 0.7)
        left, leave_after = rng.choice([None, None, 0, 60, 400]), rng.choice([None, None, None, 10 * rng.randrange(50)])
        await pause(10 * rng.randrange(30))
        got = await rig.call(path, body, left=left, leave_after=leave_after, read_ms=rng.choice([0, 0, 0, 20]))
        if plan["pipelines"]["p"]["stages"][0]["until"] == "end" and got.arrivals:
            assert got.arrivals[-1] <= (1000 if left is None else left) + 40
        assert leave_after is not None or got.whole

    await asyncio.gather(*(call() for _ in range(4)))
    await pause(400_000)
    return rig, classifier
