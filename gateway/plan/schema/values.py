"""The plan's kinds of value, read as people type them."""

import json
import math
import re
from typing import Annotated, Any, Literal
from urllib.parse import quote, urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from gateway.plan.loading.source import Unquoted
from gateway.plan.problems import Mistake

MAX_MS = 24 * 3600 * 1000
DNS = "dns+"  # before a URL: each address of its name is a replica

_MS_PER_UNIT = {
    **dict.fromkeys(["", "ms", "msec", "msecs", "millisecond", "milliseconds"], 1),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1000),
    **dict.fromkeys(["h", "hour", "hours"], 3_600_000),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60_000),
}
_DURATION = re.compile(r"([-+]?[\d._]+(?:e[-+]?\d+)?)\s*([a-z]*)")
# Only milliseconds: "1,500 s" could as well be one and a half seconds.
_GROUPED_MS = re.compile(r"([1-9]\d{0,2}(?:[,\s]\d{3})+(?:\.\d+)?)\s*(?:ms)?")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_MANAGED_HEADERS = ("content-length", "transfer-encoding", "connection", "x-remaining-budget-ms", "x-budget-id")
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d{0,100})(\.\d+)?([eE][-+]?\d{1,2})?", re.ASCII)


def _milliseconds(value: object) -> float:
    text = str(value).strip().lower()
    if grouped := _GROUPED_MS.fullmatch(text):
        text = re.sub(r"[,\s]", "", grouped[1])
    found = _DURATION.fullmatch(text)
    try:
        milliseconds = float(found[1]) * _MS_PER_UNIT[found[2]] if found else math.nan
    except (ValueError, KeyError):
        milliseconds = math.nan
    if math.isnan(milliseconds):
        raise Mistake(f"is {str(value)[:40]!r}, which is not a time.", "Write it like 150, 150ms or 1.5s.")
    if not 0.001 <= milliseconds <= MAX_MS:
        raise Mistake(f"is {str(value)[:40]}.", "A time must be above 0 and at most 24 hours.")
    return round(milliseconds, 6)


def _milliseconds_or_auto(value: object) -> float | None:
    try:
        return None if str(value).strip().lower() == "auto" else _milliseconds(value)
    except Mistake as mistake:
        raise Mistake(mistake.cause, mistake.fix.replace("150ms or 1.5s", "150ms, 1.5s or auto")) from None


def _seconds(value: object) -> float:
    text = str(value).strip()
    if re.fullmatch(r"0+(\.0*)?\s*[a-zA-Z]*", text):
        return 0.0
    try:
        return _milliseconds(text if text[-1:].isalpha() else f"{text}s") / 1000
    except Mistake:
        raise Mistake(f"is {text[:40]!r}.", "Write seconds, from 0 to 24 hours, like 30, 30s or 5min.") from None


def _above_zero(value: float) -> float:
    if value <= 0:
        raise Mistake("is 0.", "Give it a time above 0.")
    return value


def _objective(value: object) -> float:
    text = str(value).strip()
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    share = number / 100 if text.endswith("%") or number > 1 else number
    if not 0.5 <= share < 1:
        raise Mistake(f"is {text[:40]!r}.", "Write a share from 50% to just under 100%, like 99.5% or 0.995.")
    return round(share, 9)


def _megabytes(value: object) -> object:
    return re.sub(r"(?i)\s*mi?b?$", "", value.strip()) if isinstance(value, str) else value


def _concurrency(value: object) -> object:
    text = str(value).strip().lower().removesuffix(".0")
    if text != "auto" and not (re.fullmatch(r"[0-9]{1,6}", text) and 1 <= int(text) <= 100_000):
        raise Mistake(f"is {str(value)[:40]!r}.", "Write a whole number from 1 to 100,000, or auto.")
    return text if text == "auto" else int(text)


def as_target(text: str) -> str:
    return quote(text if text.startswith("/") else f"/{text}", safe="/%:@+=,;?&")


def _name(text: str) -> str:
    if not _NAME.fullmatch(text):
        raise Mistake(
            f"is {text[:80]!r}, which cannot be part of a URL.", "Use up to 64 letters, digits, '-', '_' and '.'."
        )
    return text


def _url(text: str) -> str:
    # No message repeats the URL, which may hold a password.
    text = text.strip()
    if text[: len(DNS)].lower() == DNS and not text[len(DNS) :].lower().startswith(DNS):
        return DNS + _url(text[len(DNS) :])
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        host = parts.hostname or ""
        is_http = parts.scheme in ("http", "https") and text.count("://") < 2
        valid = is_http and re.fullmatch(r"[\w.:%-]+", host) and parts.port != 0
        host.encode("idna")
    except ValueError:
        valid = False
    if not valid or parts.netloc.endswith(":"):
        raise Mistake("holds something that is not an HTTP URL.", _url_fix(text))
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise Mistake("holds a URL with credentials, a query or a fragment.", "Put credentials under `headers`.")
    return f"{parts.scheme}://{parts.netloc}{quote(parts.path.rstrip('/'), safe='/%:@+=,;')}"


def _url_fix(text: str) -> str:
    if text.startswith("$"):
        return "Write a variable with braces: ${NAME}."
    if text.startswith(("\u201c", "\u2018")):
        return "Use straight quotes, not curly ones."
    if text.count("://") > 1:
        return "Write several as a list: [http://a:8000, http://b:8000]."
    return "Write it like http://vllm:8000."


def _header_name(text: str) -> str:
    if not _HEADER_NAME.fullmatch(text):
        raise Mistake("is not a header name.", "Write each header as `Name: value`.")
    if text.lower() in _MANAGED_HEADERS:
        raise Mistake("is set by the gateway for each call.", "Remove it.")
    return text


def _correlate(text: str) -> str:
    name = text.strip().lower()
    if not _HEADER_NAME.fullmatch(name) or name in ("true", "false", "yes", "no", "on", "off", "trace"):
        raise Mistake("is not a header name.", "Write it like traceparent or X-Request-Id.")
    if re.search("authorization|cookie|(api|gateway)-?key|secret|token", name):
        raise Mistake("names a header with credentials, and a run's id is logged.", "Choose another.")
    if name in (*_MANAGED_HEADERS, "baggage", "host"):
        raise Mistake("names a header that the gateway reads or sets itself.", "Remove it.")
    return name


def _tenant_header(text: str) -> str:
    name = text.strip().lower()
    if not _HEADER_NAME.fullmatch(name) or name in ("true", "false", "yes", "no", "on", "off"):
        raise Mistake(
            "is not a header name.", "Write it like X-Team or Authorization. Teams' names go under auth.keys."
        )
    return name


def _header_value(text: str) -> str:
    text = text.strip()  # a secret read from a file ends in a newline
    if not text.replace("\t", " ").isprintable():
        raise Mistake("holds a line break or a control character.", "Keep a header's value on one line.")
    return text


def _path_pattern(text: str) -> str:
    if found := re.fullmatch(r"(GET|POST|PUT|PATCH|DELETE) +(.+)", text, re.IGNORECASE):
        return f"{found[1].upper()} {_path_pattern(found[2])}"
    return text if text.startswith(("/", "*")) else f"/{text}"


def _typed_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _typed_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed_json(item) for item in value]
    if isinstance(value, Unquoted):
        is_literal = value.lower() in ("true", "false") or _JSON_NUMBER.fullmatch(value)
        return json.loads(value.lower()) if is_literal else str(value)
    return value


def _json(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):  # JSON pasted as a string
        try:
            return json.loads(value)
        except (ValueError, RecursionError) as error:
            raise Mistake(f"is not valid JSON: {error}.", "Mend it, or write it as YAML.") from None
    return _typed_json(value)


def any_case(value: object) -> object:
    return re.sub(r"[-\s]", "_", value.strip().lower()) if isinstance(value, str) else value


def one_or_many(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _or_text(json_type: str) -> WithJsonSchema:
    """Let the JSON schema accept a string too, so that editors do not flag a quoted value, a unit or a variable."""
    return WithJsonSchema({"type": [json_type, "string"]})


Milliseconds = Annotated[float, BeforeValidator(_milliseconds), _or_text("number")]
MillisecondsOrAuto = Annotated[float | None, BeforeValidator(_milliseconds_or_auto), _or_text("number")]
Seconds = Annotated[float, BeforeValidator(_seconds), _or_text("number")]
SomeSeconds = Annotated[Seconds, AfterValidator(_above_zero)]
Objective = Annotated[float, BeforeValidator(_objective), _or_text("number")]
Target = Annotated[str, AfterValidator(as_target)]
Concurrency = Annotated[int | Literal["auto"], BeforeValidator(_concurrency), _or_text("integer")]
Number = Annotated[float, _or_text("number")]
Megabytes = Annotated[float, BeforeValidator(_megabytes), _or_text("number")]
Count = Annotated[int, _or_text("integer")]
Flag = Annotated[bool, _or_text("boolean")]
Name = Annotated[str, AfterValidator(_name)]
Url = Annotated[str, AfterValidator(_url)]
Urls = Annotated[list[Url], Field(min_length=1), BeforeValidator(one_or_many, list[Url] | Url)]
HeaderName = Annotated[str, AfterValidator(_header_name)]
Correlate = Annotated[str, AfterValidator(_correlate)]
TenantHeader = Annotated[str, AfterValidator(_tenant_header)]
HeaderValue = Annotated[str, AfterValidator(_header_value), _or_text("number")]
PathPattern = Annotated[str, AfterValidator(_path_pattern)]
Json = Annotated[Any, BeforeValidator(_json)]
Patterns = Annotated[list[PathPattern], BeforeValidator(one_or_many, list[str] | str)]
