"""Scripted upstreams. They work with the fake transport and with the loopback server alike."""

import asyncio
import json
from dataclasses import dataclass
from pathlib import Path

from tests.support.virtual_time import pause

RECORDED = Path(__file__).parents[1] / "recorded"
RECORDINGS = sorted((path.parent.name, path.name.partition(".")[0]) for path in RECORDED.glob("*/*.request.json"))
CHAT = {"model": "m", "messages": [{"role": "user", "content": "hello"}]}
STREAM = CHAT | {"stream": True}
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": {}}}]


def answers(body=None, *, after=0, status=200):
    async def handler(seen):
        await pause(after)
        seen.send({"ok": True} if body is None else body, status)

    return handler


hangs = answers(after=3_600_000)


async def breaks(seen):
    seen.drop()


async def unreachable(seen):
    seen.refuse()


class Workers:
    """A server that runs so many calls at once and queues the rest. Like Triton, it finishes abandoned work."""

    def __init__(self, count, work_ms, handler=None):
        self.work_ms, self.handler = work_ms, handler or answers()
        self.running = self.most_at_once = 0
        self.spent = []  # each call, with the ms that it took of a worker
        self.resize(count)

    def resize(self, count):
        self._free = asyncio.Semaphore(count)

    async def __call__(self, seen):
        await asyncio.shield(self._work(seen))
        await self.handler(seen)

    async def _work(self, seen):
        self.running += 1
        self.most_at_once = max(self.most_at_once, self.running)
        async with self._free:
            self.spent.append((seen, took_ms := self.work_ms(seen) if callable(self.work_ms) else self.work_ms))
            await pause(took_ms)
        self.running -= 1


def chunk(delta, finish=None, index=0):
    choice = {"index": index, "delta": delta, "finish_reason": finish}
    return {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "m", "choices": [choice]}


USAGE = chunk({}) | {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 2, "total_tokens": 3}}
ENDING = [chunk({}, "stop"), USAGE, "[DONE]"]


def streams(*events, gap=10, then=None, content_type="text/event-stream", **headers):
    """Sends events one every `gap` ms, and then runs another handler. Bytes go as they are; a number is a pause."""

    async def handler(seen):
        seen.begin(content_type, **headers)
        for event in events:
            await pause(event if isinstance(event, int) else gap)
            if not isinstance(event, int):
                seen.write(event) if isinstance(event, bytes) else seen.event(event)
        if then is not None:
            await then(seen)

    return handler


def twin(streamed, unstreamed):
    """A server whose two ways of answering come from different code."""
    return lambda seen: (streamed if seen.json.get("stream") else unstreamed)(seen)


def words(*parts, finish=None):
    return [chunk({"content": part}, finish) for part in parts]


def completion(content, finish="stop", **message):
    choice = {"index": 0, "message": {"role": "assistant", "content": content, **message}, "finish_reason": finish}
    return chunk({}) | {"object": "chat.completion", "choices": [choice], "usage": USAGE["usage"]}


def recording(server, name):
    """What a real server answered to one request: its path, its body, the whole answer and the stream."""
    request = json.loads((RECORDED / server / f"{name}.request.json").read_bytes())
    whole = json.loads((RECORDED / server / f"{name}.json").read_bytes())
    suffix, separator = ("jsonl", b"\n") if name.startswith("api-") else ("sse", b"\n\n")
    events = (RECORDED / server / f"{name}.{suffix}").read_bytes().split(separator)
    return request["path"], request["body"], whole, [event + separator for event in events if event.strip()]


@dataclass
class Llm:
    """Chat and completions as vLLM serves them. It writes " w0 w1 ..." up to `length` or the limit."""

    ttft: float = 30
    per_token: float = 10
    length: int = 10_000
    context: int = 100_000
    default_limit: int | None = None
    slowdown: float = 0  # for each further call in flight
    ms_per_prompt_byte: float = 0
    can_stream: bool = True
    running: int = 0

    async def __call__(self, seen):
        body, chat = seen.json, "messages" in seen.json
        stated = next((body[key] for key in ("max_completion_tokens", "max_tokens") if body.get(key) is not None), None)
        if stated not in (None, -1) and not body.get("min_tokens", 0) <= stated <= self.context:
            return seen.send({"error": {"message": "The limit does not fit.", "code": 400}}, 400)
        limit = {None: self.default_limit if chat else 16, -1: None}.get(stated, stated)
        count = self.length if limit is None else min(self.length, limit)
        finish = "stop" if count == self.length else "length"
        usage = {"prompt_tokens": 1, "completion_tokens": count, "total_tokens": count + 1}
        head = {"id": "c1", "created": 1, "model": body.get("model")}
        head["object"] = "chat.completion" if chat else "text_completion"
        if not (body.get("stream") and self.can_stream):
            text = "".join([word async for word in self._words(seen, count)])
            part = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
            return seen.send(head | {"choices": [{"index": 0, **part, "finish_reason": finish}], "usage": usage})
        head["object"] += ".chunk" * chat
        seen.begin()
        async for word in self._words(seen, count):
            part = {"delta": {"content": word}} if chat else {"text": word}
            last = word == f" w{count - 1}"
            seen.event(head | {"choices": [{"index": 0, **part, "finish_reason": finish if last else None}]})
        if (body.get("stream_options") or {}).get("include_usage"):
            seen.event(head | {"choices": [], "usage": usage})
        return seen.event("[DONE]")

    async def _words(self, seen, count):
        self.running += 1
        try:
            for position in range(count):
                wait = self.per_token if position else self.ttft + self.ms_per_prompt_byte * len(seen.body)
                await pause(wait * (1 + self.slowdown * (self.running - 1)))
                yield f" w{position}"
        finally:
            self.running -= 1
