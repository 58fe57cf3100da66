"""The whole data plane, between a fake caller and the fake transport."""

import json
import math
from dataclasses import dataclass, field
from random import Random

from gateway.core import WireProtocol, now
from gateway.forecast.loop_lag import LoopLag
from gateway.layers.site import Dependencies
from gateway.plan.schema.plan import Plan
from gateway.server.admin.state_metrics import StateMetrics
from gateway.server.caller import Head, Peer
from gateway.server.proxy import Proxy
from gateway.server.reload import PlanState
from gateway.stack.stacks import Stacks
from gateway.telemetry.recorder import Recorder
from gateway.telemetry.tracing.spans import Spans
from tests.support.fake_caller import FakeCaller, FakeLiveCaller
from tests.support.fake_transport import FakeTransport, as_bytes

GENERATE = "/p/s/v1/chat/completions"


def one_stage(kind, budget_ms, *, upstream=None, pipeline=None, limits=None, **stage):
    """Pipeline `p`, whose only stage `s` calls upstream `u`."""
    stages = [{"name": "s", "upstream": "u", "budget_ms": budget_ms, **stage}]
    return {
        "upstreams": {"u": {"kind": kind, "urls": ["http://u"], **(upstream or {})}},
        "pipelines": {"p": {"budget_ms": budget_ms, "stages": stages, **(pipeline or {})}},
        "limits": limits,
    }


def five_stages(**pipeline):
    stages = [
        {"name": "intent", "budget_ms": 80, "max_ms": 160},
        {"name": "retrieval", "budget_ms": 150},
        {"name": "generation", "budget_ms": 2000, "min_ms": 600, "max_ms": 2400},
        {"name": "safety", "budget_ms": 120, "owner": "trust"},
        {"name": "extraction", "budget_ms": 150, "optional": True},
    ]
    chat = {"budget_ms": 3000, "stages": [stage | {"upstream": "u"} for stage in stages], **pipeline}
    return {"upstreams": {"u": {"kind": "http", "urls": ["http://u"]}}, "pipelines": {"chat": chat}}


@dataclass
class Got:
    """A response as the caller saw it. Times are in ms from the request."""

    status: int = 0
    fields: list = field(default_factory=list)
    body: bytes = b""
    arrivals: list = field(default_factory=list)
    took: float = 0
    whole: bool = False

    def header(self, name):
        return next((value.decode() for key, value in self.fields if key == name.encode()), None)

    @property
    def outcome(self):
        return self.header("x-budget-outcome")

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        lines = [line[5:].strip() for line in self.body.split(b"\n") if line.startswith(b"data:")]
        return ["[DONE]" if line == b"[DONE]" else json.loads(line) for line in lines]

    @property
    def _choices(self):
        documents = self.events if "event-stream" in self.header("content-type") else [self.json]
        return [choice for each in documents if each != "[DONE]" for choice in each.get("choices", [])]

    @property
    def text(self):
        parts = (choice.get("delta") or choice.get("message") or choice for choice in self._choices)
        return "".join(part.get("content") or part.get("text") or "" for part in parts)

    @property
    def note(self):
        """All that the body says under `x_budget`."""
        documents = self.events if "event-stream" in self.header("content-type") else [self.json]
        return {k: v for each in documents if each != "[DONE]" for k, v in each.get("x_budget", {}).items()}

    @property
    def words(self):
        return len(self.text.split())

    @property
    def finishes(self):
        return [choice["finish_reason"] for choice in self._choices if choice.get("finish_reason")]


class Lines:
    dropped = 0

    def __init__(self):
        self.raw = []

    def info(self, line):
        self.raw.append(line)

    def of(self, event):
        return [line for line in map(json.loads, self.raw) if line["event"] == event]


class Rig:
    peer = "127.0.0.1"

    def __init__(self, plan, handler, tracer_provider=None, sharing=None, **dependencies):
        plan = Plan.model_validate(plan)
        spans = tracer_provider and Spans(plan, tracer_provider)
        self.upstream, self.log = FakeTransport(handler), Lines()
        self.seen = self.upstream.seen
        self.recorder = Recorder(plan, self.log, spans)
        transport = spans.around(self.upstream) if spans else self.upstream
        self._dependencies = Dependencies(transport, self.recorder, LoopLag(), Random(1), **dependencies)
        self.stacks = Stacks(plan, self._dependencies, sharing)
        self.proxy = Proxy(self.stacks, self.recorder)
        self.recorder.metrics.registry.register(StateMetrics(self.proxy, PlanState()))

    def follow(self, plan):
        plan = Plan.model_validate(plan)
        self.stacks = Stacks(plan, self._dependencies, self.stacks.sharing, self.stacks)
        self.proxy.follow(self.stacks)
        self.recorder.follow(plan)

    @property
    def last_line(self):
        return self.log.of("call")[-1]

    @property
    def in_flight(self):
        return self.metric("in_flight") + sum(
            replica.in_flight
            for part in self.stacks.upstreams.replica_sets.values()
            for replica in part.members.replicas
        )

    def metric(self, name, **labels):
        samples = (sample for family in self.recorder.metrics.registry.collect() for sample in family.samples)
        return sum(s.value for s in samples if s.name == f"gateway_{name}" and labels.items() <= s.labels.items())

    async def call(
        self, path, body=b"", *, method="POST", left=None, run=None, headers=(), leave_after=None, read_ms=0
    ):
        """`body` is JSON, bytes, or a tuple of chunks and pauses in ms, which is sent chunked."""
        raw = body if isinstance(body, bytes | tuple) else json.dumps(body).encode()
        framing = {"transfer-encoding": "chunked"} if isinstance(raw, tuple) else {"content-length": len(raw)}
        fields = {"content-type": "application/json", **framing, "x-remaining-budget-ms": left, "x-budget-id": run}
        fields = [(k.encode(), as_bytes(v)) for k, v in (fields | dict(headers)).items() if v is not None]
        path, _, query = path.partition("?")
        head = Head(
            method, path, query, "1.1", fields, None if isinstance(raw, tuple) else int(dict(fields)[b"content-length"])
        )
        caller = FakeCaller(head, Peer(self.peer, "http", None), Got(), raw, leave_after, read_ms)
        await self.proxy.serve(caller)
        return caller.got

    async def call_live(self, wire, path, *parts, timeout_ms=math.inf):
        """Calls over gRPC, on port 1, or opens a WebSocket. `parts` are messages, and pauses in ms."""
        is_grpc = wire is WireProtocol.GRPC
        head, peer = (
            Head("POST" if is_grpc else "GET", path, "", "1.1", [], None),
            Peer(self.peer, "http", 1 if is_grpc else None),
        )
        caller = FakeLiveCaller(head, peer, Got(), parts, None, 0)
        caller.wire, caller.leaves_at = wire, now() + timeout_ms / 1000
        await self.proxy.serve(caller)
        return caller.got
