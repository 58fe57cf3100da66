"""Finds the texts in a prompt or an answer, for a guard. A string counts as text unless it is known not to be."""

from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from gateway.core.bodies.body import Document, Unparsed, dump
from gateway.protocols.budget_field import NOTE_KEY

_LABELS = frozenset(
    {"id", "item_id", "call_id", "tool_call_id", "tool_use_id", "object", "type", "role", "status", "phase", "code"}
    | {"model", "model_name", "model_version", "system_fingerprint", "service_tier", "created_at"}
    | {"finish_reason", "stop_reason", "done_reason", "signature", "encrypted_content", "obfuscation"}
)
_ARGUMENTS = ("input", "arguments")  # of a tool call. Where they are an object, the model has written its keys too.
_PROMPT_KEYS = ("messages", "input", "prompt", "suffix", "text_input")
_MEDIA = frozenset({"image_url", "images", "input_audio", "audio_url", "video_url", "file_data", "data", "url"})
_MODELS_ITEMS = ("function_call", "reasoning")  # in the Responses API, which gives them no role


class Text(NamedTuple):
    field: tuple[str, ...]  # the same for texts that a reader would join, such as one choice's reasoning
    value: str
    is_delta: bool  # otherwise it may only repeat what earlier events have said


def texts_in(document: Document, delta_keys: Collection[str]) -> Iterator[Text]:
    """The texts of an event or of a whole answer. Those below one of `delta_keys` add to the text before them."""
    kind = str(document.get("type")) if isinstance(document.get("delta"), str) else ""
    for key, value in document.items():
        if key != NOTE_KEY:
            yield from _texts(key, value, (kind,), key in delta_keys, delta_keys)


def _texts(key: str, value: Any, place: tuple[str, ...], is_delta: bool, delta_keys: Collection[str]) -> Iterator[Text]:
    if isinstance(value, str):
        if value and not _is_label(key, value):
            yield Text((*place, key), value, is_delta)
    elif value and key in _ARGUMENTS and isinstance(value, dict | list):
        yield Text((*place, key), dump(value).decode(), is_delta)
    elif isinstance(value, dict):
        place = (*place, str(value.get("index") or 0))
        for name, member in value.items():
            if member and name != NOTE_KEY:
                yield from _texts(name, member, place, is_delta or name in delta_keys, delta_keys)
    elif isinstance(value, list):
        for position, item in enumerate(value):  # Triton lists one string for each choice
            own_place = (*place, str(position)) if position and isinstance(item, str) else place
            yield from _texts(key, item, own_place, is_delta, delta_keys)


def holds_arguments(field: tuple[str, ...]) -> bool:
    """Whether a text is a tool call's JSON. The Responses API says so in its event's type."""
    return any(name in (*_ARGUMENTS, "partial_json") or "arguments" in name for name in field)


def _is_label(key: str, value: str) -> bool:
    return key in _LABELS and value.isascii() and " " not in value


def users_turn(request: Document) -> str | None:
    """What a prompt says after the model's last turn, but for the operator's own messages. None if it is not text."""
    values = [value for key, value in request.items() if key.casefold() in _PROMPT_KEYS and value]  # Go ignores case
    items = [value if isinstance(value, list) else [value] for value in values]
    is_unread = any(isinstance(each, Unparsed | int | list) for listed in items for each in listed)
    if is_unread or request.get("prompt_embeds"):
        return None
    return "\n".join(text for listed in items for each in _last_turn(listed) for text in _strings("", each))


def _last_turn(messages: list[Any]) -> list[Any]:
    """The model's messages at the very end are the caller's words too: they begin its answer."""
    turn, has_others = [], False
    for message in reversed(messages):
        role, kind = (message.get("role"), message.get("type")) if isinstance(message, dict) else (None, None)
        is_models = role == "assistant" or kind in _MODELS_ITEMS
        if is_models and has_others:
            break
        if role not in ("system", "developer"):
            turn.append(message)
            has_others |= not is_models
    return turn[::-1]


def _strings(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        is_plain_document = value.get("type") == "text"  # whose `data` is its text, in the Messages API
        for name, member in value.items():
            if name not in _MEDIA or is_plain_document:
                yield from _strings(name, member)
    elif isinstance(value, list):
        for item in value:
            yield from _strings(key, item)
    elif isinstance(value, str) and value and not _is_label(key, value):
        yield value
