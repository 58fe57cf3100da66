"""`gateway check --live`: asks each replica for its kind's own health route."""

import asyncio
from typing import NamedTuple

import httpx

from gateway.cli.common import run_async
from gateway.core.body import MAX_PARSED_BYTES, Document, parse
from gateway.core.clock import now
from gateway.dialects import DIALECTS
from gateway.plan.schema import Plan, Upstream

_PATIENCE_S = 5.0
_TELLING_KEYS = {"openai": "data", "qdrant": "version"}  # in the answer of the kind's health route


class Probe(NamedTuple):
    upstream: str
    url: str
    works: bool
    finding: str

    def __str__(self) -> str:
        return f"{'ok    ' if self.works else 'FAILED'} {self.upstream} {self.url}: {self.finding}"


def probe_all(plan: Plan) -> list[Probe]:
    async def all_at_once() -> list[Probe]:
        # The proxy ignores HTTP_PROXY, so its check must too.
        async with httpx.AsyncClient(trust_env=False, timeout=None) as client:
            replicas = [(name, url) for name, upstream in plan.upstreams.items() for url in upstream.all_urls]
            return await asyncio.gather(*(_probe(client, plan, name, url) for name, url in replicas))

    return run_async(all_at_once())


async def _probe(client: httpx.AsyncClient, plan: Plan, name: str, url: str) -> Probe:
    upstream, started_at = plan.upstreams[name], now()
    dialect = DIALECTS[upstream.kind]
    headers = {key.encode(): value.encode() for key, value in upstream.headers.items()}
    try:
        async with (
            asyncio.timeout(_PATIENCE_S),
            client.stream("GET", dialect.locate(url, dialect.identity_path), headers=headers) as response,
        ):
            document = await _document(response) if upstream.kind in _TELLING_KEYS else {}
    except TimeoutError:
        return Probe(name, url, False, f"no answer within {_PATIENCE_S:g} s.")
    except httpx.ConnectError as error:
        return Probe(name, url, False, f"cannot connect ({error}). Check the URL, and that the server is running.")
    except (httpx.HTTPError, httpx.InvalidURL):
        return Probe(name, url, False, "it does not speak HTTP/1.1. Is this a gRPC port?")
    works, advice = _judge(upstream, response.status_code, document)
    finding = (
        f"{dialect.identity_path} answered {response.status_code} in {(now() - started_at) * 1000:.0f} ms.{advice}"
    )
    if models := _models(document):
        finding += f" Models: {', '.join(models)}."
        stages = (stage for pipeline in plan.pipelines.values() for stage in pipeline.stages)
        for model in sorted({stage.model for stage in stages if stage.upstream == name and stage.model} - {*models}):
            finding += f" The plan's model {model!r} is not among them."
    return Probe(name, url, works, finding)


def _judge(upstream: Upstream, status: int, document: Document) -> tuple[bool, str]:
    if upstream.kind == "http":  # it has no known route, so any answer shows that it is there
        return status < 500, ""
    if status in (401, 403):
        if upstream.headers:
            return False, " It refuses the credentials under `headers`."
        return True, " It wants credentials: callers must send theirs, or set `headers`."
    lacks_its_key = upstream.kind in _TELLING_KEYS and _TELLING_KEYS[upstream.kind] not in document
    if status == 404 or (status == 200 and lacks_its_key):
        return False, f" Check that it is of kind {upstream.kind}, and the URL's path."
    return status == 200, "" if status == 200 else " It is not ready."


async def _document(response: httpx.Response) -> Document:
    body = b""
    async for chunk in response.aiter_bytes():
        if len(body := body + chunk) > MAX_PARSED_BYTES:
            return {}
    return parse(body) or {}


def _models(document: Document) -> list[str]:
    listed = document.get("data")
    names = [each.get("id") for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    return [name for name in names if isinstance(name, str) and name.isprintable()]
