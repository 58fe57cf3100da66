"""Writes error bodies in each API's format, and recognises the errors that a server reports after it has said 200."""

import re

from gateway.core.bodies.body import Document

# Where servers state a status: vLLM, SGLang and llama-server use the first, and TGI the last.
_STATUS_KEYS = ("code", "status", "status_code", "http_status_code")
_KIND_KEYS = ("error_type", "code", "type")
# For errors that state only their kind: TGI's and TEI's, and those of the OpenAI and Anthropic APIs.
_STATUS_OF_KIND = {
    **dict.fromkeys(("validation", "template_error", "missing_template_variable", "tool_error"), 422),
    **dict.fromkeys(("invalid_request_error", "badrequesterror", "invalid_prompt", "context_length_exceeded"), 400),
    **dict.fromkeys(("overloaded", "rate_limit_error", "rate_limit_exceeded"), 429),
    **dict.fromkeys(("not_found_error", "model_not_found"), 404),
    "authentication_error": 401,
    "permission_error": 403,
    "request_too_large": 413,
    "generation": 424,
    "incomplete_generation": 500,
    "overloaded_error": 503,
}
_FAILED_ENDING = re.compile("abort|error|cancel|fail", re.IGNORECASE)
_ANTHROPIC_TYPES = {403: "permission_error", 404: "not_found_error", 413: "request_too_large", 504: "timeout_error"}


def openai_error(status: int, code: str, message: str) -> Document:
    kind = "timeout_error" if status == 504 else "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def anthropic_error(status: int, code: str, message: str) -> Document:
    kind = _ANTHROPIC_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message, "code": code}}


def plain_error(status: int, code: str, message: str) -> Document:
    """Return an error in Ollama's and Triton's format."""
    return {"error": message}


def is_error(document: Document) -> bool:
    if len(document) == 1 and "detail" in document:  # FastAPI's
        return True
    return bool(document.get("error")) or "error" in (document.get("type"), document.get("object"))


def is_failed_ending(reason: object) -> bool:
    """Whether a finish reason, or a response's status, says that the server gave up."""
    return _FAILED_ENDING.search(str(reason)) is not None


def status_of(error: Document) -> int | None:
    """Return the status that an error would have had, or None if it does not show whose fault it was."""
    places = [place for place in (error.get("error"), error) if isinstance(place, dict)]
    for stated in (str(place.get(key)) for place in places for key in _STATUS_KEYS):
        if re.fullmatch("[45][0-9][0-9]", stated):
            return int(stated)
    kinds = (str(place.get(key)).lower() for place in places for key in _KIND_KEYS)
    return next((_STATUS_OF_KIND[kind] for kind in kinds if kind in _STATUS_OF_KIND), None)
