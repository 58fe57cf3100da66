"""A scripted vLLM that writes sentences. It can think first, be brief, continue an answer, and fail part-way."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.support.upstreams import chunk
from tests.support.virtual_time import pause


def sentences(length):
    """Tokens that all differ. Every sixth ends a sentence, and so does the last."""
    words = (f"wo{chr(97 + n // 26 % 26)}{chr(97 + n % 26)}" for n in range(length))
    return [
        " " * bool(n) + (word if n % 6 else word.title()) + "." * (n % 6 == 5 or n == length - 1)
        for n, word in enumerate(words)
    ]


def text_of(length):
    return "".join(sentences(length))


def story(length, **more):
    return {"model": "m", "messages": [{"role": "user", "content": f"Write {length} tokens."}], **more}


@dataclass
class Writer:
    ttft: float = 30
    per_token: float = 10
    slowdown: float = 0  # for each further call in flight
    tokens: Callable = sentences
    thinks: int = 0
    obeys: tuple = ("thinking_token_budget", "reasoning_effort")
    refuses: tuple = ()
    continues: bool = True
    faults: list = field(default_factory=list)  # one for each call: ("break" | "abort" | "stall", at which token)
    running: int = 0

    async def __call__(self, seen):
        if seen.request.method == "GET":
            return seen.send({"data": []})
        if any(refused.encode() in seen.body for refused in self.refuses):
            return seen.send({"error": {"message": "That is not supported.", "code": 400}}, 400)
        self.running += 1
        try:
            return await self._write(seen, seen.json)
        finally:
            self.running -= 1

    def _deltas(self, body):
        """The deltas to write, and the prompt's tokens."""
        asked = [each["content"] for each in body["messages"] if each["role"] == "user"][-1]
        tokens, written = self.tokens(min(map(int, re.findall(r"\d+", str(asked))))), 0
        if self.continues and body.get("continue_final_message") and body["add_generation_prompt"] is False:
            begun = body["messages"][-1]["content"]
            written = next(n for n in range(len(tokens) + 1) if len("".join(tokens[:n])) >= len(begun))
        read = {key: body[key] for key in self.obeys if key in body}
        thoughts = min(self.thinks, read.get("thinking_token_budget", self.thinks))
        thoughts = 0 if written else {"none": 0, "low": 20}.get(read.get("reasoning_effort"), thoughts)
        return [{"reasoning": " hm"}] * thoughts + [{"content": each} for each in tokens[written:]], 10 + written

    async def _write(self, seen, body):
        everything, prompt_tokens = self._deltas(body)
        deltas, options = everything[: body.get("max_tokens")], body.get("stream_options") or {}
        finish, head = "stop" if deltas == everything else "length", {"id": f"c{seen.at}"}
        fault, at = self.faults.pop(0) if self.faults else (None, None)

        def usage(tokens):
            counts = {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}
            return {"usage": counts | {"total_tokens": prompt_tokens + tokens}}

        if body.get("stream"):
            seen.begin()
        for n, delta in enumerate(deltas):
            await pause((self.per_token if n else self.ttft) * (1 + self.slowdown * (self.running - 1)))
            if n == at and fault == "break":
                return seen.drop()
            if n == at and fault == "abort":
                deltas, finish = deltas[:n], "abort"
                break
            if n == at:
                await pause(3_600_000)
            if body.get("stream"):
                counted = usage(n + 1) if options.get("continuous_usage_stats") else {}
                seen.event(chunk(delta | ({} if n else {"role": "assistant"})) | head | counted)
        if not body.get("stream"):
            said = {key: "".join(each.get(key, "") for each in deltas) or None for key in ("content", "reasoning")}
            choice = {"index": 0, "message": {"role": "assistant", **said}, "finish_reason": finish}
            return seen.send(chunk({}) | {"object": "chat.completion", "choices": [choice]} | usage(len(deltas)))
        seen.event(chunk({}, finish) | head)
        if options.get("include_usage"):
            seen.event(chunk({}) | head | {"choices": []} | usage(len(deltas)))
        return seen.event("[DONE]")
