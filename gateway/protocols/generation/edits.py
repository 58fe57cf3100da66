"""Edits of a prompt that several APIs share. Each returns a new document, or None if this one has no place for it."""

from typing import Literal

from gateway.core.bodies.body import Document

# The ways to limit thinking, the mildest that is sure to leave time first. The last is for gpt-oss, which must think.
ThinkingLimit = Literal["budget", "none", "low"]
# Qwen3's template reads the first, and those of DeepSeek and Granite the second.
TEMPLATE_WITHOUT_THINKING: Document = {"chat_template_kwargs": {"enable_thinking": False, "thinking": False}}


def merged(document: Document, fields: Document) -> Document:
    """Set `fields`, and keep the caller's other settings in any block among them."""
    blocks = {
        key: own for key in fields if isinstance(own := document.get(key), dict) and isinstance(fields[key], dict)
    }
    return document | fields | {key: own | fields[key] for key, own in blocks.items()}


def with_suffix(document: Document, key: str, text: str) -> Document | None:
    prompt = document.get(key)
    return document | {key: prompt + text} if isinstance(prompt, str) else None


def with_last_message(document: Document, key: str, message: Document) -> Document | None:
    """Add a message, unless the caller has begun the assistant's turn itself."""
    last = _last_message(document, key)
    return document | {key: [*document[key], message]} if last and last.get("role") != "assistant" else None


def with_user_text(document: Document, key: str, text: str, part_type: str) -> Document | None:
    """Add text to the end of the last message, if that is the user's."""
    if not (last := _last_message(document, key)) or last.get("role") != "user":
        return None
    if isinstance(content := last.get("content"), list):
        edited: Document | None = last | {"content": [*content, {"type": part_type, "text": text}]}
    else:
        edited = with_suffix(last, "content", f"\n\n{text}")
    return edited and document | {key: [*document[key][:-1], edited]}


def _last_message(document: Document, key: str) -> Document | None:
    messages = document.get(key)
    return messages[-1] if isinstance(messages, list) and messages and isinstance(messages[-1], dict) else None
