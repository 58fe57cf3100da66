"""A simulated vLLM server: answers of varied length, written more slowly the busier it is."""

import asyncio
import math
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field, ValidationError

from gateway.core.body import Document, dump
from gateway.core.clock import now, unix_time
from gateway.dialects import sse
from gateway.lab.chance import Chance, Latency

MODEL = "simulated"

_TEXT = (
    "This answer comes from a simulated server, which writes one word at a time and slows down under load, "
    "so that you can watch a budget hold without a GPU."
)
_WORDS = _TEXT.split()
_LONGEST_ANSWER = 400


@dataclass
class Engine:
    first_token: Latency
    ms_per_token: float
    slowdown_per_call: float  # continuous batching: each further sequence makes every step a little longer
    median_tokens: int
    slow_spell_s: tuple[float, float] = (0, 0)  # in each minute from its first call, it is three times slower
    running: int = 0
    first_call_at: float | None = None

    async def write(self, wait_s: float, count: int) -> AsyncGenerator[str]:
        self.running += 1
        self.first_call_at = self.first_call_at or now()
        try:
            due_at = now() + wait_s * self._slowdown()
            for position in range(count):
                await asyncio.sleep(due_at - now())
                yield " " * bool(position) + _WORDS[position % len(_WORDS)]
                due_at += self.ms_per_token / 1000 * self._slowdown()
        finally:
            self.running -= 1

    def _slowdown(self) -> float:
        is_unwell = self.slow_spell_s[0] <= (now() - (self.first_call_at or 0)) % 60 < self.slow_spell_s[1]
        return (3 if is_unwell else 1) * (1 + self.slowdown_per_call * (self.running - 1))


class _Asked(BaseModel):
    model: str = MODEL
    messages: list[Any] | None = None
    prompt: Any = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    min_tokens: int = Field(default=0, le=100_000)
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None


class _Completion:
    def __init__(self, asked: _Asked, natural_length: int, *, chat: bool) -> None:
        self._chat, self._options = chat, asked.stream_options or {}
        limit = asked.max_completion_tokens or asked.max_tokens or (None if chat else 16)
        length = max(natural_length, asked.min_tokens)
        self.count = min(length, limit or length)
        self._finish_reason = "stop" if self.count == length else "length"
        self._prompt_tokens = len(dump(asked.messages or asked.prompt)) // 4
        self._head = {"id": f"cmpl-{uuid.uuid4().hex}", "created": int(unix_time()), "model": asked.model}

    def whole(self, text: str) -> Document:
        part = {"message": {"role": "assistant", "content": text}} if self._chat else {"text": text}
        choice = {"index": 0, **part, "logprobs": None, "finish_reason": self._finish_reason}
        kind = "chat.completion" if self._chat else "text_completion"
        return {**self._head, "object": kind, "choices": [choice], "usage": self._usage(self.count)}

    async def events(self, words: AsyncGenerator[str]) -> AsyncIterator[bytes]:
        head = {**self._head, "object": "chat.completion.chunk" if self._chat else "text_completion"}
        written = 0
        async with aclosing(words):
            async for word in words:
                if self._chat and not written:
                    yield sse.encode({**head, "choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]})
                written += 1
                part = {"delta": {"content": word}} if self._chat else {"text": word}
                finish_reason = self._finish_reason if written == self.count else None
                running = {"usage": self._usage(written)} if self._options.get("continuous_usage_stats") else {}
                yield sse.encode({**head, "choices": [{"index": 0, **part, "finish_reason": finish_reason}], **running})
        if self._options.get("include_usage"):
            yield sse.encode({**head, "choices": [], "usage": self._usage(written)})
        yield b"data: [DONE]\n\n"

    def _usage(self, tokens: int) -> Document:
        prompt = self._prompt_tokens
        return {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens}


def _refusal(message: str) -> Response:
    return JSONResponse({"error": {"message": message, "type": "BadRequestError", "param": None, "code": 400}}, 400)


def llm_app(engine: Engine, chance: Chance) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.get("/health")
    async def health() -> Response:
        return Response()

    @app.get("/v1/models")
    async def models() -> Document:
        return {"object": "list", "data": [{"id": MODEL, "object": "model", "created": 0, "owned_by": "gateway"}]}

    @app.post("/v1/chat/completions")
    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        chat = request.url.path.endswith("/chat/completions")
        try:
            asked = _Asked.model_validate_json(await request.body())
        except ValidationError as error:
            return _refusal("; ".join(f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors()))
        if not (asked.messages if chat else asked.prompt):
            return _refusal(f"`{'messages' if chat else 'prompt'}` is required.")
        luck = chance.of_answer(request)
        length = min(math.ceil(luck.lognormvariate(math.log(engine.median_tokens), 0.6)), _LONGEST_ANSWER)
        completion = _Completion(asked, length, chat=chat)
        words = engine.write(engine.first_token.draw_s(chance.of_timing(request)), completion.count)
        if asked.stream:
            return StreamingResponse(completion.events(words), media_type="text/event-stream")
        text = ""
        async with aclosing(words):
            async for word in words:
                text += word
                if await request.is_disconnected():
                    break
        return JSONResponse(completion.whole(text))

    return app
