"""`gateway init`: detects each server's kind, and writes a first plan in observe mode."""

import asyncio
import contextlib
import json
import re
from functools import partial
from ipaddress import ip_address
from itertools import count
from pathlib import Path
from typing import NamedTuple

import httpx

from gateway.cli.common import fail, run_async, say, url_or_fail
from gateway.cli.measuring import logs
from gateway.cli.output import show_json
from gateway.cli.plans import grpc_probe
from gateway.core import ENTRY
from gateway.core.bodies.body import MAX_PARSED_BYTES, Document, parse
from gateway.plan.checks.grpc import INSTALL, has_extra
from gateway.plan.loading.load import load
from gateway.plan.problems import PlanError
from gateway.plan.schema.upstream import with_http_scheme
from gateway.plan.schema.values import DNS

_PATIENCE_S = 10.0  # chosen: time for a server that a script has only just started
_USUAL_NAMES = {
    "openai": "generation",
    "triton": "inference",
    "qdrant": "retrieval",
    "http": "service",
    "grpc": "service",
}
_FIRST_GRPC_PORT = 8720
_NAMED = re.compile(r"([^=/:]+)=(.*)", re.DOTALL)
_ROUTE = re.compile(r"/(v1/(chat/completions|completions|embeddings|models)|v2(/.*)?|v1|collections(/.*)?)$")

_HEAD = """\
# A first plan. Observe mode measures, and changes and cuts nothing.
#
#   1. gateway serve {file} --log-file waterfall.jsonl, and point the application at the URLs that it prints
#   2. gateway report waterfall.jsonl --plan {file}
#   3. gateway tune {file} waterfall.jsonl --output {file}, which writes the stages' budgets
#   4. Set `mode: enforce`, on one stage at a time or on the pipeline
#
# Or go straight to step 4: a stage with no budget_ms then learns its own.
version: 1

upstreams:
"""
_PIPELINE = """
pipelines:
  {name}:
    budget_ms: {budget_ms:.10g} # what your users will wait in all
    mode: observe
    # targets: {{p95_ms: {p95_ms:.0f}, on_time: 99%}} # for `gateway report --check` and the alerts
    stages: # in calling order. Give one `after: []` if it runs beside the one before it.
"""
_FINISH = "        finish: {} # once enforced: finish answers in time where possible, or else end them at a sentence\n"
_EMBEDS = "It is a text-embeddings server."


class Given(NamedTuple):
    name: str
    urls: list[str]
    is_grpc: bool  # it was written with grpc://


class Found(NamedTuple):
    name: str
    urls: list[str]
    kind: str
    note: str
    is_sure: bool = True
    is_grpc: bool = False  # its URLs are gRPC addresses

    @property
    def may_generate(self) -> bool:
        return self.kind == "openai" and self.note != _EMBEDS


def run(
    arguments: list[str], pipeline: str, budget_ms: float, output: Path | None, *, force: bool, as_json: bool
) -> None:
    if output is not None and output.is_file() and not force:
        fail(f"{output} exists already. Choose another with --output, or add --force.")
    given = [_parsed(argument) for argument in arguments]
    names = [each.name for each in given if each.name]
    if twice := next((name for name in names if names.count(name) > 1), None):
        fail(f"The name {twice!r} is given twice. Write replicas as {twice}=URL,URL.")
    found = _named(run_async(_detect_all(given)))
    text = _text(found, pipeline, budget_ms, output)
    try:
        load(output or Path("plan.yaml"), text=text)
    except PlanError as error:
        fail(" ".join(f"{problem.cause} {problem.fix}" for problem in error.problems[:1]))
    if output is not None:
        logs.write(output, text.encode())
    for each in found:
        say(f"{each.name}: {each.kind}. {each.note}")
    if as_json:
        show_json({"upstreams": [each._asdict() for each in found], "plan": text, "output": output and str(output)})
    elif output is None:
        print(text, end="")
    else:
        say(f"Wrote {output}. Next: gateway serve {output} --log-file waterfall.jsonl")


def _parsed(argument: str) -> Given:
    named = _NAMED.fullmatch(argument)
    name, urls = (named[1].strip(), named[2]) if named else ("", argument)
    # People paste the URL that their client has.
    addresses = (_ROUTE.sub("", url_or_fail(with_http_scheme(url))) for url in urls.split(","))
    return Given(name, list(dict.fromkeys(addresses)), is_grpc=with_http_scheme(urls) != urls)


async def _detect_all(given: list[Given]) -> list[Found]:
    async with httpx.AsyncClient(trust_env=False, timeout=None) as client:  # as the proxy, which ignores HTTP_PROXY
        return await asyncio.gather(*(_detect_replicas(client, each) for each in given))


async def _detect_replicas(client: httpx.AsyncClient, given: Given) -> Found:
    name, urls, is_grpc = given
    replicas = await asyncio.gather(*(_detect(client, name, url) for url in urls))
    if is_grpc:
        replicas = [
            each if each.is_grpc else await _over_grpc(name, each.urls[0]) or _taken_for_grpc(each) for each in replicas
        ]
    sure = [each for each in replicas if each.is_sure]
    if len({(each.kind, each.is_grpc) for each in sure}) > 1:
        kinds = ", ".join(f"{each.urls[0]} is {each.kind}{' over gRPC' * each.is_grpc}" for each in sure)
        fail(f"A comma joins replicas of one server, but {kinds}. Put a space between stages.")
    doubted = ", ".join(each.urls[0] for each in replicas if sure and not each.is_sure)
    first = (sure or replicas)[0]
    return first._replace(urls=urls, note=first.note + f" Check {doubted}, which did not say so." * bool(doubted))


async def _detect(client: httpx.AsyncClient, name: str, url: str) -> Found:
    base, found = url.removeprefix(DNS), partial(Found, name, [url])
    routes = ("/", "/v2", "/v2/health/ready", "/v1/models", "/info")
    root, v2, ready, models, info = answers = await asyncio.gather(*(_get(client, base + route) for route in routes))
    if "qdrant" in str(root[1].get("title", "")).lower():
        return found("qdrant", "Qdrant answers there.")
    if isinstance(listed := models[1].get("data"), list):
        ids = [each["id"] for each in listed if isinstance(each, dict) and isinstance(each.get("id"), str)]
        return found("openai", f"It serves {json.dumps(ids[:5])[1:-1] or 'no model yet'}.")
    # A server that answers 200 to everything is not Triton for that.
    if "extensions" in v2[1] or (ready[0] == 200 and models[0] == 404 and info[0] == 404):
        return found("triton", "It speaks Triton's protocol.")
    if "model_type" in info[1]:
        return found("openai", _EMBEDS)
    if root[0] in (401, 403):
        return found("http", "It wants a key, so its kind is a guess.", is_sure=False)
    if models[0] in (401, 403):
        return found("openai", "It wants a key: callers must send theirs, or set `headers`.")
    has_http = any(status for status, _ in answers)
    if (over_grpc := await _over_grpc(name, url)) is not None:  # Milvus has both on one port
        return over_grpc._replace(note=over_grpc.note + " For its HTTP routes, add it as kind http." * has_http)
    if has_http:
        return found("http", "It is of no known kind. List its reads under `idempotent`.")
    note = "Nothing answered, so check the URL and set `kind`: openai, triton, qdrant, http or grpc."
    return found("http", note + f" To recognise gRPC: {INSTALL}." * (not has_extra()), is_sure=False)


async def _over_grpc(name: str, url: str) -> Found | None:
    if (kind := await grpc_probe.kind_at(url.removeprefix(DNS))) is None:
        return None
    advice = " List its reads under `idempotent`." * (kind == "grpc")
    return Found(name, [url], kind, f"It speaks gRPC, so its callers use the stage's grpc_port.{advice}", is_grpc=True)


def _taken_for_grpc(found: Found) -> Found:
    note = "Nothing answered over gRPC, so check the address. Set `kind` if it is triton or qdrant."
    return found._replace(kind="grpc", note=note, is_sure=False, is_grpc=True)


async def _get(client: httpx.AsyncClient, url: str) -> tuple[int, Document]:
    """Return a GET's status and JSON body. The status is 0 if nothing answered."""
    status, body = 0, b""
    with contextlib.suppress(httpx.HTTPError, httpx.InvalidURL, OSError):
        async with asyncio.timeout(_PATIENCE_S), contextlib.aclosing(await _connected(client, url)) as response:
            status = response.status_code
            async for chunk in response.aiter_bytes():
                if len(body := body + chunk) > MAX_PARSED_BYTES:
                    break
    return status, parse(body) or {}


async def _connected(client: httpx.AsyncClient, url: str) -> httpx.Response:
    """Send a GET, retrying until it connects: a script may have only just started the server."""
    while True:
        with contextlib.suppress(httpx.ConnectError):
            return await client.send(client.build_request("GET", url), stream=True)
        await asyncio.sleep(0.5)


def _named(found: list[Found]) -> list[Found]:
    taken = {ENTRY, *(each.name for each in found)}
    named = []
    for each in found:
        name = each.name or _host_name(each.urls[0]) or _USUAL_NAMES[each.kind]
        if not each.name and name in taken:
            name = next(f"{name}-{number}" for number in count(2) if f"{name}-{number}" not in taken)
        taken.add(name)
        named.append(each._replace(name=name))
    return named


def _host_name(url: str) -> str | None:
    host = httpx.URL(url.removeprefix(DNS)).raw_host.decode()
    with contextlib.suppress(ValueError):
        ip_address(host)
        return None
    return None if host == "localhost" else host.partition(".")[0]


def _text(found: list[Found], pipeline: str, budget_ms: float, output: Path | None) -> str:
    def word(name: str) -> str:
        is_plain = re.fullmatch(r"[\w.-]+", name, re.ASCII) and name.lower() != "null"
        return name if is_plain else json.dumps(name)

    grpc_ports = count(_FIRST_GRPC_PORT)
    text = _HEAD.format(file=word(output.name) if output else "plan.yaml")
    for each in found:
        text += f"  # {each.note.replace('${', '$ {')}\n"
        key = "grpc_urls" if each.is_grpc and each.kind != "grpc" else "urls"
        text += f"  {word(each.name)}: {{kind: {each.kind}, {key}: {json.dumps(each.urls)}}}\n"
    text += _PIPELINE.format(name=word(pipeline), budget_ms=budget_ms, p95_ms=max(0.8 * budget_ms, 1))
    for each in found:
        text += f"      - name: {word(each.name)}\n        upstream: {word(each.name)}\n" + _FINISH * each.may_generate
        text += f"        grpc_port: {next(grpc_ports)}\n" if each.is_grpc else ""
    return text
