"""A real gateway and a scripted upstream on loopback sockets, and a client that sends exact bytes."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import h11

from gateway.plan.schema.plan import Plan
from gateway.server.gateway import Gateway
from gateway.server.hosting import listen, url_of
from gateway.server.reload import PlanFile
from tests.support.rig import Got, Lines


class Peer:
    """One request on a real connection, with the same means to answer as the fake transport gives."""

    def __init__(self, request, writer, nth_on_connection):
        self.method, self.target, self.fields = request.method.decode(), request.target.decode(), list(request.headers)
        self.writer, self.nth_on_connection = writer, nth_on_connection
        self.body, self.chunked = b"", False
        self.hung_up = asyncio.Event()

    @property
    def json(self):
        return json.loads(self.body)

    def header(self, name):
        return next((value.decode() for key, value in self.fields if key == name.encode()), None)

    def head(self, status, fields):
        lines = [f"HTTP/1.1 {status} X", *(f"{name}: {value}" for name, value in fields), "", ""]
        self._put("\r\n".join(lines).encode())

    def _put(self, raw):
        if not self.writer.is_closing():
            self.writer.write(raw)

    def begin(self, content_type="text/event-stream"):
        self.chunked = True
        self.head(200, [("content-type", content_type), ("transfer-encoding", "chunked")])

    def write(self, chunk):
        self._put(b"%x\r\n%b\r\n" % (len(chunk), chunk))

    def event(self, data):
        self.write(f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n".encode())

    def send(self, body, status=200, fields=(("content-type", "application/json"),)):
        raw = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.head(status, [*fields, ("content-length", len(raw))])
        self._put(b"" if self.method == "HEAD" else raw)

    def drop(self):
        self.chunked = False
        self.writer.close()


class Upstream:
    def __init__(self, handler):
        self.handler, self.seen = handler, []

    async def serve(self, reader, writer):
        with contextlib.suppress(OSError, h11.ProtocolError, asyncio.CancelledError), contextlib.closing(writer):
            upcoming = asyncio.ensure_future(self._next_bytes(reader))
            for nth in range(1000):
                parser, peer = h11.Connection(h11.SERVER), None
                while not isinstance(event := parser.next_event(), h11.EndOfMessage):
                    if event is h11.NEED_DATA:
                        parser.receive_data(await upcoming)
                        upcoming = asyncio.ensure_future(self._next_bytes(reader))
                    elif isinstance(event, h11.Request):
                        self.seen.append(peer := Peer(event, writer, nth))
                    elif isinstance(event, h11.Data):
                        peer.body += event.data
                    else:
                        return
                await self._answer(peer, upcoming)
        if peer is not None:
            peer.hung_up.set()

    async def _next_bytes(self, reader):
        with contextlib.suppress(OSError):
            return await reader.read(1 << 20)
        return b""

    async def _answer(self, peer, upcoming):
        work = asyncio.ensure_future(self.handler(peer))
        await asyncio.wait([work, upcoming], return_when=asyncio.FIRST_COMPLETED)
        if not work.done():
            work.cancel()
            raise ConnectionResetError
        work.result()
        if peer.chunked:
            peer.write(b"")


class Client:
    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    def send(self, request_line, *fields, body=b""):
        self._method = request_line.split()[0]
        self._parser = h11.Connection(h11.CLIENT)
        self._parser.send(h11.Request(method=self._method, target="/", headers=[("host", "gateway")]))
        self.writer.write("\r\n".join([f"{request_line} HTTP/1.1", "Host: gateway", *fields, "", ""]).encode() + body)

    async def event(self):
        while (event := self._parser.next_event()) is h11.NEED_DATA:
            self._parser.receive_data(await self.reader.read(1 << 20))
        return event

    async def response(self):
        got, chunks = Got(), []
        with contextlib.suppress(h11.RemoteProtocolError):
            while not isinstance(event := await self.event(), h11.EndOfMessage):
                if isinstance(event, h11.Data):
                    chunks.append(event.data)
                else:
                    got.status, got.fields = event.status_code, list(event.headers)
            got.whole = True
        got.body = b"".join(chunks)
        return got

    async def call(self, request_line, *fields, body=b""):
        raw = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send(request_line, *fields, f"Content-Length: {len(raw)}", body=raw)
        return await self.response()


async def until(condition):
    while not condition():  # noqa: ASYNC110 (the state is another server's, which sets no event)
        await asyncio.sleep(0.005)


@contextlib.asynccontextmanager
async def running(plan, handler, *, path=None, tls=None):
    """Upstreams whose URL is the placeholder `http://u` are pointed at a server that runs `handler`.

    With a `path`, the plan is written there and watched, and `write` replaces it. With `tls`, the server speaks that.
    """
    upstream, log, clients = Upstream(handler), Lines(), []
    listener, data, admin = (listen("127.0.0.1", 0) for _ in range(3))
    url = url_of(listener, "https" if tls else "http")

    def text_of(plan):
        plan = json.loads(json.dumps(plan).replace('"http://u"', json.dumps(url)).replace("{port}", url.split(":")[2]))
        for each in plan["upstreams"].values():
            each.setdefault("health", False)  # so that the upstream sees only the test's own requests
        return json.dumps(plan)

    def write(plan):
        path.write_text(text_of(plan))

    if path is None:
        gateway = Gateway(Plan.model_validate_json(text_of(plan)), data, admin, log)
    else:
        write(plan)
        plan_file = PlanFile(path)
        gateway = Gateway(plan_file.read().plan, data, admin, log, plan_file=plan_file)
    address = data.getsockname()

    async def connect(port=address[1], **options):
        clients.append(Client(*await asyncio.open_connection(address[0], port, **options)))
        return clients[-1]

    urls = {"url": url_of(data), "admin_url": url_of(admin), "write": write, "text_of": text_of}
    server = await asyncio.start_server(upstream.serve, sock=listener, backlog=2048, ssl=tls)
    serving = asyncio.create_task(gateway.run())
    try:
        await until(gateway.is_ready)
        yield SimpleNamespace(
            upstream=upstream,
            seen=upstream.seen,
            log=log,
            connect=connect,
            stop=gateway.stop,
            gateway=gateway,
            serving=serving,
            **urls,
        )
    finally:
        for client in clients:
            client.writer.transport.abort()
        gateway.stop()
        await serving
        server.close()
