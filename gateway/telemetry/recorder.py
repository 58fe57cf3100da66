"""The one place that turns a finished call or run into metrics and a log line."""

from collections.abc import Iterator
from typing import Protocol

from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from gateway.core.trace import Trace
from gateway.plan.schema import Plan
from gateway.store.run import Run
from gateway.telemetry.log import json_logger
from gateway.telemetry.metrics import Metrics
from gateway.telemetry.waterfall import call_line, run_line


class LineSink(Protocol):
    @property
    def dropped(self) -> int: ...

    def info(self, line: bytes) -> None: ...


class Recorder:
    def __init__(self, plan: Plan, sink: LineSink) -> None:
        self.metrics = Metrics(plan)
        self._log = json_logger(sink)
        self.metrics.registry.register(_DroppedLines(sink))

    def call_began(self, trace: Trace) -> None:
        self.metrics.call_began(trace)

    def call_ended(self, trace: Trace) -> None:
        self.metrics.call_ended(trace)
        self._log.info(**call_line(trace))

    def run_ended(self, run: Run) -> None:
        self.metrics.run_ended(run)
        self._log.info(**run_line(run))


class _DroppedLines(Collector):
    def __init__(self, sink: LineSink) -> None:
        self._sink = sink

    def collect(self) -> Iterator[CounterMetricFamily]:
        yield CounterMetricFamily("gateway_log_lines_dropped", "Lines that could not be written.", self._sink.dropped)
