"""A real gateway between a gRPC channel and scripted gRPC servers, all of which pass raw bytes."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import grpc

from tests.support.loopback import running
from tests.support.ports import free_port
from tests.support.rig import one_stage
from tests.support.upstreams import answers

METHOD = "/test.Service/Method"
NO_LIMIT = [("grpc.max_receive_message_length", -1)]


class Seen:
    """One call as its server saw it."""

    def __init__(self, method, context):
        self.method, self.context = method, context
        self.metadata, self.timeout_s = dict(context.invocation_metadata()), context.time_remaining()
        self.messages, self.was_cancelled, self.ended = [], False, asyncio.Event()

    async def read(self):
        """The next message, or None at the end."""
        if (message := await self.context.read()) is grpc.aio.EOF:
            await self.context.read()  # the library reports a cancellation as an end first
            return None
        self.messages.append(message)
        return message


class Server(grpc.GenericRpcHandler):
    def __init__(self, handler, credentials=None, port=0):
        self.handler, self.seen = handler, []
        self.server, address = grpc.aio.server(handlers=[self], options=NO_LIMIT), f"127.0.0.1:{port}"
        self.port = (
            self.server.add_secure_port(address, credentials) if credentials else self.server.add_insecure_port(address)
        )
        self.url = f"http{'s' * bool(credentials)}://127.0.0.1:{self.port}"

    def service(self, details):
        async def handle(_, context):
            self.seen.append(seen := Seen(details.method, context))
            try:
                await self.handler(seen)
            except asyncio.CancelledError:
                seen.was_cancelled = True
                raise
            finally:
                seen.ended.set()

        return grpc.stream_stream_rpc_method_handler(handle)

    async def __aenter__(self):
        await self.server.start()
        return self

    async def __aexit__(self, *_):
        await self.server.stop(None)


async def echo(seen):
    while (message := await seen.read()) is not None:
        await seen.context.write(message)


async def silent(seen):
    await seen.read()
    await asyncio.Event().wait()


def fails(code, message="No.", trailers=()):
    async def handler(seen):
        await seen.read()
        await seen.context.abort(code, message, trailers)

    return handler


async def result_of(call):
    """Waits for the end of any kind of call."""
    messages = []
    with contextlib.suppress(grpc.RpcError):
        if hasattr(call, "__aiter__"):
            async for message in call:
                messages.append(message)  # noqa: PERF401 (those before an error are kept)
        else:
            messages.append(await call)
    head, trailers = dict(tuple(await call.initial_metadata())), tuple(await call.trailing_metadata())
    ending = {"code": (await call.code()).name, "details": await call.details(), "trailers": trailers}
    return SimpleNamespace(messages=messages, head=head, outcome=head.get("x-budget-outcome"), **ending)


def grpc_stage(kind="grpc", budget_ms=30_000, *, upstream=None, **keys):
    """As `one_stage`, on a free gRPC port. `grpc://0` stands for the first scripted server, and so on."""
    addresses = {"urls": ["grpc://0"]} if kind == "grpc" else {"grpc_urls": ["grpc://0"]}
    return one_stage(kind, budget_ms, upstream=addresses | (upstream or {}), **{"grpc_port": free_port()} | keys)


@contextlib.asynccontextmanager
async def running_grpc(plan, *handlers, over_http=None, path=None):
    async with contextlib.AsyncExitStack() as cleanup:
        servers = [await cleanup.enter_async_context(Server(handler)) for handler in handlers]

        def addressed(plan):
            text = json.dumps(plan)
            for number, server in enumerate(servers):
                text = text.replace(f'"grpc://{number}"', json.dumps(server.url))
            return json.loads(text)

        rig = await cleanup.enter_async_context(running(addressed(plan), over_http or answers(), path=path))
        rig.address = f"127.0.0.1:{plan['pipelines']['p']['stages'][0]['grpc_port']}"
        rig.channel = await cleanup.enter_async_context(grpc.aio.insecure_channel(rig.address, NO_LIMIT))

        async def call(message=b"asked", method=METHOD, timeout=None, **metadata):  # noqa: ASYNC109 (gRPC's own)
            pairs = [(name.replace("_", "-"), value) for name, value in metadata.items()]
            return await result_of(rig.channel.unary_unary(method)(message, timeout=timeout, metadata=pairs))

        async def lines(count=1, event="call"):
            while len(rig.log.of(event)) < count:  # noqa: ASYNC110 (the log sets no event)
                await asyncio.sleep(0.005)
            return rig.log.of(event)

        rig.servers, rig.grpc_seen, rig.call, rig.lines, rig.addressed = (
            servers,
            servers[0].seen,
            call,
            lines,
            addressed,
        )
        yield rig
