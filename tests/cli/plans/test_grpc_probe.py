"""`init` and `check --live` on gRPC ports."""

import asyncio
import contextlib

import grpc
import pytest

from gateway.cli.plans import init
from gateway.cli.plans.probe import probe_all
from gateway.plan.loading.load import load
from gateway.plan.schema.plan import Plan
from tests.support.grpc_loopback import Server, echo, fails
from tests.support.ports import absent_url
from tests.support.rig import one_stage

pytestmark = pytest.mark.sockets

SERVICES = {"triton": "/inference.", "qdrant": "/qdrant.", "grpc": "/other."}


def server_of(kind):
    lacks_it = fails(grpc.StatusCode.UNIMPLEMENTED)
    return Server(lambda seen: (echo if seen.method.startswith(SERVICES[kind]) else lacks_it)(seen))


@pytest.mark.parametrize("kind", SERVICES)
async def test_init_writes_a_plan_for_a_grpc_port_that_passes_the_live_check(kind, tmp_path):
    async with server_of(kind) as server:
        arguments = [f"grpc://127.0.0.1:{server.port}"], "p", 1000, tmp_path / "plan.yaml"
        await asyncio.to_thread(init.run, *arguments, force=False, as_json=False)
        plan, warnings, *_ = load(tmp_path / "plan.yaml")
        (probe,) = await asyncio.to_thread(probe_all, plan)
    (upstream,) = plan.upstreams.values()
    assert (upstream.kind, upstream.all_urls, warnings, probe.works) == (kind, [server.url], [], True)


async def test_the_live_check_names_a_grpc_port_under_urls_and_a_wrong_one_under_grpc_urls():
    async with server_of("triton") as triton, server_of("qdrant") as qdrant:
        upstream = {"urls": [triton.url, absent_url()], "grpc_urls": [qdrant.url, absent_url()]}
        probes = await asyncio.to_thread(
            probe_all, Plan.model_validate(one_stage("triton", 100, upstream=upstream, grpc_port=1))
        )
    expected = "list it under `grpc_urls`", "cannot connect", "of kind triton", "names the server's gRPC port"
    assert all(words in probe.finding and not probe.works for words, probe in zip(expected, probes, strict=True))


@pytest.mark.parametrize(
    ("scheme", "speaks_grpc", "kind"), [("http", True, "grpc"), ("grpc", False, "grpc"), ("http", False, "http")]
)
async def test_init_takes_a_port_that_answers_http_for_grpc_if_it_speaks_that_or_is_said_to(
    scheme, speaks_grpc, kind, tmp_path
):
    async def pipe(reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while data := await reader.read(65_536):
                writer.write(data)

    async def both(reader, writer):
        if (start := await reader.readexactly(3)) == b"PRI" and speaks_grpc:
            answers, asking = await asyncio.open_connection("127.0.0.1", server.port)
            asking.write(start)
            await asyncio.gather(pipe(reader, asking), pipe(answers, writer))
        else:
            writer.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
            writer.close()

    async with server_of("grpc") as server, await asyncio.start_server(both, "127.0.0.1", 0) as front:
        arguments = [f"s={scheme}://127.0.0.1:{front.sockets[0].getsockname()[1]}"], "p", 1000, tmp_path / "plan.yaml"
        await asyncio.to_thread(init.run, *arguments, force=False, as_json=False)
    assert load(tmp_path / "plan.yaml").plan.upstreams["s"].kind == kind
