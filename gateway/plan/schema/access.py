"""Who may call, and the blocks that hold credentials. No message repeats a key, a password or the store's address."""

import re
import ssl
from functools import cached_property
from ipaddress import ip_network
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainSerializer,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from gateway.core.attempt import Pems
from gateway.plan.problems import Mistake
from gateway.plan.schema.block import Block, as_flag
from gateway.plan.schema.values import Count, Flag, Milliseconds, Name, Number, any_case, one_or_many

LOOPBACK = ["127.0.0.0/8", "::1/128"]

_STORE_SCHEMES = ("valkey", "valkeys", "redis", "rediss")
_ORIGIN = re.compile(r"(?P<scheme>[a-z][a-z0-9+.-]*)://(?P<host>[\w.-]+|\[[0-9a-f:]+\])(?P<port>:[0-9]{1,5})?/?")


def _keys(value: object) -> object:
    """Split the value into keys, since one variable or file may hold several."""
    items: list[Any] = value if isinstance(value, list) else [value]
    if not all(isinstance(item, str) for item in items):
        raise Mistake("holds something that is not a key.", 'Write it like ["${GATEWAY_KEY}"].')
    lines = (line for item in items for line in item.splitlines() if not line.lstrip().startswith("#"))
    keys = [key.strip() for line in lines for key in line.partition(" #")[0].split(",") if key.strip()]
    if any(re.fullmatch(r"\$[A-Z_][A-Z0-9_]*|\$\(\w+\)|(file|env):.*", key) for key in keys):
        raise Mistake("holds what looks like the name of a key, and not the key.", "Write ${NAME} or ${file:PATH}.")
    if not keys:
        raise Mistake("holds no key, so no caller could get in.", "Check the variable or file that it comes from.")
    if not all(key.isprintable() for key in keys):
        raise Mistake("holds a key with a control character.", "Remove it.")
    return keys


def _beside_the_plan(text: str, about: ValidationInfo) -> str:
    return str((about.context or {}).get("folder", Path()) / Path(text.strip()))


def _store_url(text: str) -> str:
    text = text.strip()
    try:
        parts = urlsplit(text if "://" in text else f"valkey://{text}")
        is_valid = parts.scheme in _STORE_SCHEMES and parts.hostname and parts.port != 0 and as_flag(text) is None
        (parts.hostname or "").encode("idna")
    except ValueError:
        is_valid = False
    if not is_valid or not re.fullmatch(r"/?\d{0,5}", parts.path) or parts.query or parts.fragment:
        fix = "Write it like valkey://valkey:6379/0, or valkeys:// for TLS. Give a password under `password`."
        raise Mistake("is not the URL of a Valkey or Redis server.", fix)
    return parts.geturl()


def _origin(text: str) -> str:
    """Normalise an origin to what a browser sends: lower case, with no path and no default port."""
    if (text := text.strip().lower()) == "*":
        return text
    found = _ORIGIN.fullmatch(text)
    if found is None:
        fix = 'Write it like https://app.example.com or http://localhost:3000, with no path; or only "*" for any.'
        raise Mistake("holds something that is not an origin.", fix)
    try:
        host = found["host"].encode("idna").decode()
    except UnicodeError:
        raise Mistake("holds an origin whose host is not valid.", "Check it for stray dots.") from None
    is_default = (found["scheme"], found["port"]) in (("http", ":80"), ("https", ":443"))
    return f"{found['scheme']}://{host}{'' if is_default else found['port'] or ''}"


def _network(text: str) -> str:
    try:
        return str(ip_network(text.strip(), strict=False))
    except ValueError:
        fix = "Write it like 10.0.0.5 or 10.0.0.0/8, with no name or port."
        raise Mistake("holds something that is not an address or a network.", fix) from None


def _separated(value: object) -> object:
    """Split each item at commas and spaces, since one variable may hold several."""
    items = value if isinstance(value, list) else [value]
    return [each for item in items for each in (item.replace(",", " ").split() if isinstance(item, str) else [item])]


Origin = Annotated[str, AfterValidator(_origin)]
Networks = Annotated[list[Annotated[str, AfterValidator(_network)]], BeforeValidator(_separated, list[str] | str)]
File = Annotated[str, AfterValidator(_beside_the_plan)]
WayIn = Annotated[Literal["entry", "ports"], BeforeValidator(any_case)]


Secrets = Annotated[list[str], BeforeValidator(_keys, list[str] | str)]


class Team(Block):
    """The holder of a named key."""

    key: Secrets = Field(repr=False)
    """Its key; or several, so that an old and a new one can overlap."""
    pipelines: Annotated[list[str], Field(min_length=1), BeforeValidator(one_or_many, list[str] | str)] | None = None
    """The pipelines that it may call. Default: all."""
    weight: Number = Field(default=1, ge=0.001, le=1000)
    """Its share of a full upstream, against the other tenants' weights."""

    @model_validator(mode="before")
    @classmethod
    def _may_be_only_a_key(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return {"key": data}
        return data | {"pipelines": []} if data.get("pipelines", "") is None else data  # blank must not mean all


def _listed_or_named(value: object, as_teams: ValidatorFunctionWrapHandler) -> object:
    # Not a union, which would report each mistake once for every member.
    return as_teams(value) if value and isinstance(value, dict) else _keys(value or [])


if TYPE_CHECKING:
    Keys = list[str] | dict[str, Team]
else:
    Keys = Annotated[
        dict[Name, Team],
        WrapValidator(_listed_or_named, dict[str, Team | list[str] | str] | list[str] | str),
        PlainSerializer(lambda keys: keys),
    ]


class Auth(Block):
    """Who may call the gateway."""

    keys_: Keys = Field(alias="keys", repr=False)
    """Callers must send one of them as X-Gateway-Key. A list, or a mapping from each team's name."""
    api_key: Flag = False
    """A key may also come as an SDK's own api_key, which is then not forwarded."""
    open: Annotated[list[WayIn], BeforeValidator(one_or_many, list[WayIn] | WayIn)] = Field([])
    """What needs no key: entry routes, and the stages' own ports."""

    @property
    def teams(self) -> dict[str, Team]:
        """By name. Keys that are only listed are one team, whose name is empty."""
        return self.keys_ if isinstance(self.keys_, dict) else {"": Team.model_construct(key=self.keys_)}

    def key_for(self, pipeline: str) -> str | None:
        """A key that may call the pipeline, if any may."""
        return next((team.key[0] for team in self.teams.values() if pipeline in (team.pipelines or [pipeline])), None)


class Cors(Block):
    """Which web pages may call the gateway from a browser."""

    origins: Annotated[list[Origin], Field(min_length=1), BeforeValidator(_separated, list[str] | str)]
    """Such as https://app.example.com, or "*" for any."""
    credentials: Flag = False
    """Let those pages send the browser's cookies too."""

    @model_validator(mode="after")
    def _credentials_are_not_for_all(self) -> Self:
        if self.credentials and "*" in self.origins:
            raise Mistake("would let any site call with its visitors' cookies.", 'List the origins in place of "*".')
        return self


class ListenerTls(Block):
    """HTTPS for callers."""

    cert: File
    """A PEM file with the gateway's certificate, and then its chain."""
    key: File | None = None
    """A PEM file with its private key. Default: it is in the same file."""

    @property
    def files(self) -> list[str]:
        return list(filter(None, (self.cert, self.key)))

    @cached_property
    def context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        _load_identity(context, self.cert, self.key)
        return context

    @cached_property
    def pems(self) -> Pems:
        return _pems(None, self.cert, self.key)


class ClientTls(Block):
    """How the gateway checks a server, and proves who it is itself."""

    ca: File | None = None
    """A PEM file with the authorities to trust, in place of the system's."""
    cert: File | None = None
    """A PEM file with the gateway's client certificate."""
    key: File | None = None
    """A PEM file with its private key. Default: it is in the same file."""

    @model_validator(mode="after")
    def _key_has_a_certificate(self) -> Self:
        if self.key and not self.cert:
            raise Mistake("has a key but no certificate.", "Add `cert`.")
        return self

    @property
    def files(self) -> list[str]:
        return list(filter(None, (self.ca, self.cert, self.key)))

    @cached_property
    def context(self) -> ssl.SSLContext:
        _check_readable(self.ca)
        try:
            context = ssl.create_default_context(cafile=self.ca)
        except ssl.SSLError:
            raise Mistake(f"{self.ca} holds no certificate in PEM form.", _CONVERT) from None
        if self.cert:
            _load_identity(context, self.cert, self.key)
        return context

    @cached_property
    def pems(self) -> Pems:
        return _pems(self.ca, self.cert, self.key)


class Store(Block):
    """A Valkey or Redis server through which gateways share runs, the cache and limits."""

    url: Annotated[str, AfterValidator(_store_url)] = Field(repr=False)
    """valkey:// or redis://, or valkeys:// or rediss:// for TLS."""
    password: str | None = Field(None, repr=False)
    """In place of one in the URL."""
    timeout_ms: Milliseconds = 20
    """The longest that a call waits for it. It is also never over a tenth of the stage's budget."""
    prefix: Name = "gateway"
    """Begins every key. Gateways that should not share anything need different ones."""
    gateways: Count = Field(default=1, ge=1, le=1000)
    """How many gateways to reckon with in splitting limits, until the store has first answered."""
    tls: ClientTls | None = None
    """A private authority, or a client certificate."""

    @property
    def address(self) -> str:
        """The part of its URL that may be shown."""
        return urlsplit(self.url).netloc.rpartition("@")[2]

    @property
    def uses_tls(self) -> bool:
        return self.url.startswith(("valkeys:", "rediss:"))


def store_or_url(value: object) -> object:
    """Expand a bare URL to a store block. An empty URL means no store, so that a variable can switch it on."""
    url = value.get("url") if isinstance(value, dict) else value
    if isinstance(url, str) and url.strip().lower() in ("", "memory", "false"):
        return None
    return {"url": value} if isinstance(value, str) else value


_CONVERT = "It should begin with -----BEGIN; `openssl x509 -inform der` converts a binary one."


def _check_readable(*files: str | None) -> None:
    for file in filter(None, files):
        try:
            Path(file).open("rb").close()
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or "it is not a file's name"
            shown = "The file" if "-----" in file else file  # the PEM text itself, pasted in place of a path
            raise Mistake(f"{shown} cannot be read: {reason}.", "Give its path, from the plan's folder.") from None


def _pems(ca: str | None, cert: str | None, key: str | None) -> Pems:
    return Pems(*(Path(file).read_bytes() if file else None for file in (ca, cert, key or cert)))


def _load_identity(context: ssl.SSLContext, cert: str, key: str | None) -> None:
    def refuse_to_ask() -> NoReturn:
        raise Mistake(f"The key in {key or cert} has a passphrase.", "Remove that, with `openssl pkey`.")

    _check_readable(cert, key)
    try:
        context.load_cert_chain(cert, key, refuse_to_ask)
    except ssl.SSLError as error:
        if "MISMATCH" in (error.reason or ""):
            raise Mistake(f"The key in {key or cert} is not that of {cert}.", "Give the matching pair.") from None
        has_key = [b"PRIVATE KEY-----" in Path(file).read_bytes() for file in (cert, key or cert)]
        if not has_key[1] and b"-----BEGIN" in Path(key or cert).read_bytes():
            fix = "Swap `cert` and `key`." if has_key[0] else "Give the key's file under `key`."
            raise Mistake(f"{key or cert} holds no private key.", fix) from None
        files = f"{cert} and {key} do" if key else f"{cert} does"
        raise Mistake(f"{files} not hold a certificate and its private key in PEM form.", _CONVERT) from None
