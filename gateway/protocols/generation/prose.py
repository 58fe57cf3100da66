"""Tells the text that a person will read from JSON and tool calls, and changes its end in an unstreamed answer."""

import re
from collections.abc import Iterator
from typing import Any

from gateway.core.bodies.body import Document
from gateway.protocols.generation.answer import Answer
from gateway.protocols.generation.reasoning import answer_start

TEXT_KEYS = ("content", "text", "delta", "response", "text_output", "output_text")

_JSON = re.compile(r'\s*(\{|\[\s*([\[{"]|(-?[\d.]+|true|false|null)\s*,))')
# As Qwen, Mistral and Llama write them where the server has no parser for them.
_TOOL_CALLS = ("<tool_call>", "[TOOL_CALLS]", "<|python_tag|>", "<function=")


def is_prose(answer: Answer) -> bool:
    """Whether all of the answer so far is text for a person. A prompt alone can ask for JSON, so the text is read."""
    text = answer.text
    if answer.has_tool_call or answer.garbled or answer.text_length != len(text):  # a refusal is counted too
        return False
    return not (_JSON.match(text, answer_start(text)) or any(marker in text for marker in _TOOL_CALLS))


def end_text(whole: Document, text: str, length: int, added: str) -> None:
    """Keep `length` characters of an answer's `text`, which may be in several blocks, and put `added` after them."""
    end = len(text)
    for holder, key in reversed(list(_text_fields(whole))):
        value = holder[key]
        if value.endswith(text):  # Triton puts the prompt in front
            end = len(text)
        elif not text.endswith(value, 0, end):
            continue
        start = end - len(value)
        holder[key], end = value[: max(length - start, 0)] + added * (start < length <= end), max(start, 0)


def _text_fields(holder: Any, name: str = "") -> Iterator[tuple[Any, Any]]:
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        own_name = key if isinstance(key, str) else name
        if isinstance(value, dict | list):
            yield from _text_fields(value, own_name)
        elif value and isinstance(value, str) and own_name in TEXT_KEYS:
            yield holder, key
