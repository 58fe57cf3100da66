"""One scripted answer in each API's stream, and what a client of that API would make of a reply."""

import json
from typing import NamedTuple

from tests.support.upstreams import chunk
from tests.support.virtual_time import pause

_ASKED = [{"role": "user", "content": "Go."}]


class Api(NamedTuple):
    kind: str
    route: str
    body: dict

    def request(self, stream):
        route = self.route + "_stream" * (stream and self.kind == "triton")
        return self.kind, "/p/s" + route, self.body | {"stream": stream}


APIS = {
    "chat": Api("openai", "/v1/chat/completions", {"model": "m", "messages": _ASKED}),
    "completions": Api("openai", "/v1/completions", {"model": "m", "prompt": "Go.", "max_tokens": 900}),
    "messages": Api("openai", "/v1/messages", {"model": "m", "messages": _ASKED, "max_tokens": 900}),
    "responses": Api("openai", "/v1/responses", {"model": "m", "input": "Go."}),
    "ollama": Api("openai", "/api/chat", {"model": "m", "messages": _ASKED}),
    "generate": Api("triton", "/v2/models/m/generate", {"text_input": "Go.", "max_tokens": 900}),
}


def _choices(name, tokens, at_limit, *, chat):
    def part(text, reason):
        return {"index": 0, **({"delta": {"content": text}} if chat else {"text": text}), "finish_reason": reason}

    usage = {"prompt_tokens": 500, "completion_tokens": len(tokens), "total_tokens": 500 + len(tokens)}
    parts = [*(part(token, None) for token in tokens), part("", "length" if at_limit else "stop")]
    events = [chunk({}) | {"id": name, "choices": [each]} for each in parts]
    return [], events[:-1], [events[-1], chunk({}) | {"id": name, "choices": [], "usage": usage}, "[DONE]"]


def _messages(name, tokens, at_limit):
    message = {"id": name, "type": "message", "role": "assistant", "model": "m", "usage": {"input_tokens": 500}}
    start = {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}}
    deltas = [{"type": "content_block_delta", "index": 0, "delta": {"type": "text_delta", "text": t}} for t in tokens]
    stop = {"delta": {"stop_reason": "max_tokens" if at_limit else "end_turn"}, "usage": {"output_tokens": len(tokens)}}
    ending = [{"type": "content_block_stop", "index": 0}, {"type": "message_delta", **stop}, {"type": "message_stop"}]
    return [{"type": "message_start", "message": message}, start], deltas, ending


def _responses(name, tokens, at_limit):
    response = {"id": name, "object": "response", "created_at": 1, "model": "m", "status": "in_progress", "output": []}
    response |= {"parallel_tool_calls": False, "tool_choice": "none", "tools": []}
    item = {"id": f"msg_{name}", "type": "message", "role": "assistant", "status": "in_progress", "content": []}
    place, part = {"item_id": item["id"], "output_index": 0, "content_index": 0}, {"type": "output_text", "text": ""}
    whole = part | {"text": "".join(tokens), "annotations": []}
    done = item | {"status": "completed", "content": [whole]}
    status = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}} if at_limit else {}
    last = response | {"status": "completed", "output": [done]} | status
    last["usage"] = {"input_tokens": 500, "output_tokens": len(tokens)}
    events = [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.added", "output_index": 0, "item": item},
        {"type": "response.content_part.added", **place, "part": part},
        *({"type": "response.output_text.delta", **place, "delta": token} for token in tokens),
        {"type": "response.output_text.done", **place, "text": whole["text"]},
        {"type": "response.content_part.done", **place, "part": whole},
        {"type": "response.output_item.done", "output_index": 0, "item": done},
        {"type": f"response.{last['status']}", "response": last},
    ]
    events = [event | {"sequence_number": number} for number, event in enumerate(events)]
    return events[:3], events[3:-4], events[-4:]


def _ollama(name, tokens, at_limit):
    lines = [{"model": "m", "message": {"role": "assistant", "content": each}, "done": False} for each in [*tokens, ""]]
    last = {"done": True, "done_reason": "length" if at_limit else "stop", "eval_count": len(tokens)}
    return [], lines[:-1], [lines[-1] | last]


_STREAMS = {
    "chat": lambda *given: _choices(*given, chat=True),
    "completions": lambda *given: _choices(*given, chat=False),
    "messages": _messages,
    "responses": _responses,
    "ollama": _ollama,
    "generate": lambda _, tokens, __: ([], [{"model_name": "m", "text_output": token} for token in tokens], []),
}


class Speaker:
    """Writes `tokens`, a token every 10 ms, from the first that is not in the request. Its first stream may break."""

    def __init__(self, api, tokens, breaks_at=None):
        self.api, self.tokens, self.breaks_at = api, tokens, breaks_at

    async def __call__(self, seen):
        body, breaks_at, self.breaks_at = seen.json, self.breaks_at, None
        limits = [body.get("max_tokens"), body.get("max_output_tokens"), body.get("options", {}).get("num_predict")]
        rest = [token for token in self.tokens if token.encode() not in seen.body]
        tokens = rest[: next(filter(None, limits), None)]
        if self.api == "generate" and not body["stream"]:
            await pause(10 * len(tokens))
            return seen.send({"model_name": "m", "text_output": body["text_input"] + "".join(tokens)})
        opening, deltas, closing = _STREAMS[self.api](f"id{seen.at}", tokens, tokens != rest)
        seen.begin("application/x-ndjson" if self.api == "ollama" else "text/event-stream")
        await pause(20)
        for position, event in enumerate([*opening, *deltas, *closing], -len(opening)):
            await pause(10 if 0 <= position < len(deltas) else 0)
            if position == breaks_at:
                return seen.drop()
            seen.write(json.dumps(event).encode() + b"\n") if self.api == "ollama" else seen.event(event)
        return None


class Said(NamedTuple):
    text: str
    is_at_limit: bool
    note: dict
    ids: set


def read(api, got):
    """The text of a stream's deltas or of a whole answer, and how it ended."""
    is_events = "event-stream" in got.header("content-type")
    documents = [e for e in got.events if e != "[DONE]"] if is_events else list(map(json.loads, got.body.splitlines()))
    text, note, ids = "", {}, set()
    for each in documents:
        assert "error" not in each, each
        holder = each.get("response") or (each["message"] if each.get("type") == "message_start" else each)
        note |= holder.get("x_budget", {})
        ids |= {holder["id"]} if "id" in holder else set()
        text += _text_in(api, each)
    is_at_limit = any(word in got.body for word in (b'"length"', b':"max_tokens"', b':"max_output_tokens"'))
    return Said(text.removeprefix("Go."), is_at_limit or ("cut" in note and api == "generate"), note, ids)


def _text_in(api, document):
    match api, document:
        case "chat", {"choices": [{"delta": said} | {"message": said}]}:
            return said.get("content") or ""
        case "completions", {"choices": [{"text": text}]}:
            return text
        case "messages", {"delta": {"text": text}} | {"content": [{"text": text}]}:
            return text
        case "responses", {"delta": text} | {"output": [{"content": [{"text": text}]}]}:
            return text
        case ("ollama", {"message": {"content": text}}) | ("generate", {"text_output": text}):
            return text
    return ""
