"""A simulated vLLM server: its routes, and answers of varied length."""

import math
import uuid
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from random import Random
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel, Field, ValidationError

from gateway.core import unix_time
from gateway.core.bodies.body import Document, dump
from gateway.lab.answers import compose
from gateway.lab.engine import Engine, Speed
from gateway.lab.randomness import Chance
from gateway.lab.server_metrics import VllmMetrics, expose
from gateway.protocols.framing import SSE

MODEL = "simulated"

_LONGEST_ANSWER = 400


class _Asked(BaseModel):
    model: str = MODEL
    messages: list[Any] | None = None
    prompt: Any = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    min_tokens: int = Field(default=0, le=100_000)
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    continue_final_message: bool = False

    def question_and_start(self) -> tuple[Any, str]:
        """Return what is asked, and the start of the answer if it is to be continued."""
        match self.messages:
            case [*question, {"role": "assistant", "content": str(start)}] if self.continue_final_message:
                return question, start
        return self.messages or self.prompt, ""


class _Completion:
    def __init__(self, asked: _Asked, natural_length: int, *, chat: bool) -> None:
        self._chat, self._options = chat, asked.stream_options or {}
        limit = asked.max_completion_tokens or asked.max_tokens or (None if chat else 16)
        question, start = asked.question_and_start()
        written = len(start.split())
        # The words have a generator of their own, so that they change neither lengths nor timing.
        rest = compose(max(natural_length, written + max(asked.min_tokens, 1)), Random(dump(question)))[written:]
        self.tokens = rest[:limit]
        self.count = len(self.tokens)
        self._finish_reason = "stop" if self.count == len(rest) else "length"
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
                    yield SSE.encode({**head, "choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}]})
                written += 1
                part = {"delta": {"content": word}} if self._chat else {"text": word}
                finish_reason = self._finish_reason if written == self.count else None
                running = {"usage": self._usage(written)} if self._options.get("continuous_usage_stats") else {}
                yield SSE.encode({**head, "choices": [{"index": 0, **part, "finish_reason": finish_reason}], **running})
        if self._options.get("include_usage"):
            yield SSE.encode({**head, "choices": [], "usage": self._usage(written)})
        yield b"data: [DONE]\n\n"

    def _usage(self, tokens: int) -> Document:
        prompt = self._prompt_tokens
        return {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens}


def _refusal(message: str) -> Response:
    return JSONResponse({"error": {"message": message, "type": "BadRequestError", "param": None, "code": 400}}, 400)


def llm_app(speed: Speed, median_tokens: int, chance: Chance) -> FastAPI:
    app, metrics = FastAPI(openapi_url=None), VllmMetrics(MODEL)
    engine = Engine(speed, metrics)
    expose(app, metrics.registry)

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
        rng = chance.of_answer(request)
        length = min(math.ceil(rng.lognormvariate(math.log(median_tokens), 0.6)), _LONGEST_ANSWER)
        completion = _Completion(asked, length, chat=chat)
        words = engine.write(dump(asked.messages or asked.prompt), completion.tokens, chance.of_timing(request))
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
