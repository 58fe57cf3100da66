"""`gateway load`: sends a scenario's runs or replays a log, and prints the results."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from random import Random
from typing import NamedTuple
from urllib.parse import urlsplit

import orjson
import typer
from rich.progress import Progress

from gateway.analysis.reading import Tally
from gateway.analysis.report import Figures
from gateway.analysis.runs import assemble
from gateway.cli.common import fail, load_or_fail, run_async, say, url_or_fail
from gateway.cli.measuring import load_output, logs
from gateway.cli.output import new_progress, show, show_json
from gateway.core.failures import Failure
from gateway.core.http import headers as h
from gateway.lab.http_client import HttpClient
from gateway.lab.load import results, scenario
from gateway.lab.load.arrivals import MAX_RUNS, Shape, TooManyRuns, lasting, offsets_s
from gateway.lab.load.bodies import Bodies
from gateway.lab.load.driver import Driver
from gateway.lab.load.script import Script, Scripts
from gateway.plan.loading.load import Loaded, load
from gateway.plan.problems import PlanError
from gateway.plan.schema.plan import Plan
from gateway.server.hosting import on_signal
from gateway.transport.connector import NoConnection, NoTls

_PAUSE_S = 2.0  # plus one budget, between a search's steps; chosen: lets the servers recover from the last
_START_S = 15.0  # chosen: time for a gateway that a script has only just started
_MAX_REPLAYED = 200_000  # runs; chosen: bounds memory, since all are held to be sorted
_INTERRUPTED = 130  # as a shell reports Ctrl-C


class Options(NamedTuple):
    url: str | None  # None to go straight to the upstreams
    shape: Shape
    runs: int | None
    replay: list[Path]
    speed: float
    replay_seconds: float
    bodies: Path | None
    answers: Path | None
    finds_capacity: bool
    seed: int
    force: bool
    as_json: bool


def run(plan_file: Path, scenario_file: Path, options: Options) -> None:
    url = options.url and url_or_fail(options.url)
    loaded = load_or_fail(lambda: _plan(plan_file, scenario_file, needs_secrets=url is None))
    plan = loaded.plan
    try:
        name, asked = scenario.read(scenario_file, plan)
        driver = Driver(plan, name, asked, Bodies(asked, options.bodies), url, options.seed)
    except PlanError as error:
        fail(error)
    named = (each for request in asked.stages.values() for each in (request.file, request.samples))
    inputs = [plan_file, scenario_file, options.bodies, *options.replay]
    inputs += [Path(each) for each in named if isinstance(each, str)]
    logs.refuse_to_overwrite(options.answers, "--save-answers", inputs)
    if options.answers and options.answers.is_file() and options.answers.stat().st_size and not options.force:
        fail(f"{options.answers} exists already. Choose another with --save-answers, or add --force.")
    stages = [stage for stage in plan.pipelines[name].called if stage.name in asked.stages]
    if url is None and (sharded := [stage.name for stage in stages if plan.upstreams[stage.upstreams[0]].shards]):
        fail(
            f"--direct cannot call {sharded[0]}: only the gateway merges shards. Leave that stage out of the scenario."
        )
    scripts = Scripts(plan.pipelines[name], asked)
    replayed = _replayed(name, scripts, options) if options.replay else None
    with contextlib.ExitStack() as cleanup:
        if url is not None:
            run_async(_require_gateway(url, loaded, name))
        if options.answers is not None:
            driver.on_answer = cleanup.enter_context(_saving(options.answers))
        load_ = _Load(plan, name, driver, scripts, options, cleanup.enter_context(new_progress()))
        try:
            document = run_async(load_.go(replayed))
        except TooManyRuns as error:
            fail(error)
    if options.as_json:
        show_json(document)
    elif options.finds_capacity:
        show(load_output.of_search(document))
    else:
        show(load_output.of_load(document, by_period=options.shape.ramp_to is not None or bool(options.shape.spikes)))
    if driver.should_stop:
        raise typer.Exit(_INTERRUPTED)


def _plan(plan_file: Path, scenario_file: Path, *, needs_secrets: bool) -> Loaded:
    try:
        return load(plan_file, needs_secrets=needs_secrets)
    except PlanError:
        with contextlib.suppress(PlanError):
            load(scenario_file, needs_secrets=False)
            fail(f"{scenario_file} is a plan. Give the plan first, and then the scenario.")
        raise


@contextlib.contextmanager
def _saving(path: Path) -> Iterator[Callable[[Figures], None]]:
    """Yield a function that saves an answer. The file's old contents stay until the first answer comes."""
    is_first = path.is_file()

    def save(line: Figures) -> None:
        nonlocal is_first
        if is_first:
            is_first = False
            file.truncate(0)
        file.write(orjson.dumps(line) + b"\n")

    try:
        file = path.open("ab")
    except OSError as error:
        fail(f"{path} cannot be written: {error.strerror}.")
    with file:
        yield save


class _Load:
    def __init__(
        self, plan: Plan, name: str, driver: Driver, scripts: Scripts, options: Options, progress: Progress
    ) -> None:
        self._name, self._pipeline, self._driver, self._scripts = name, plan.pipelines[name], driver, scripts
        self._options, self._progress, self._steps = options, progress, 0

    async def go(self, replayed: list[tuple[float, Script]] | None) -> Figures:
        on_signal("SIGINT", self._stop)
        on_signal("SIGTERM", self._stop)
        if replayed is not None:
            # With the mean gap after the last run, as a drawn load has.
            seconds = replayed[-1][0] * len(replayed) / max(len(replayed) - 1, 1)
            return await self._drive(replayed, len(replayed), seconds, "Replaying")
        if self._options.finds_capacity:
            return await results.find_capacity(self._at, self._options.shape.rate)
        return await self._at(self._options.shape.rate)

    def _stop(self) -> None:
        if self._driver.should_stop:
            raise KeyboardInterrupt
        say("Waiting for the runs under way. Press Ctrl-C again to drop them.")
        self._driver.should_stop = True

    async def _at(self, rate: float) -> Figures:
        if self._steps:
            await asyncio.sleep(_PAUSE_S + min(self._pipeline.budget_ms / 1000, 10))
            self._driver.seed += 1  # or a cache would answer the next step
        self._steps += 1
        shape, runs = self._options.shape._replace(rate=rate), self._options.runs
        offsets, rng = offsets_s(shape, Random(self._options.seed), runs), Random(f"{self._options.seed}/mix")
        due = ((offset_s, self._scripts.drawn(rng)) for offset_s in offsets)
        figures = await self._drive(due, len(offsets), lasting(shape, runs).seconds, f"{rate:.4g} runs a second")
        if self._options.finds_capacity:
            say(f"Tried {rate:.4g} runs a second. Missed: {', '.join(figures['missed_targets']) or 'nothing'}.")
        return figures

    async def _drive(self, due: Iterable[tuple[float, Script]], count: int, seconds: float, title: str) -> Figures:
        bar = self._progress.add_task(title, total=count)
        self._driver.on_run = lambda: self._progress.advance(bar)
        driven = await self._driver.drive(due, seconds)
        return {"direct": self._options.url is None} | results.figures(self._name, self._pipeline, driven)


def _replayed(name: str, scripts: Scripts, options: Options) -> list[tuple[float, Script]]:
    def due() -> Iterator[tuple[float, Script]]:
        rng, first_ms, most = Random(options.seed), math.inf, min(options.runs or MAX_RUNS, _MAX_REPLAYED + 1)
        for count, logged in enumerate(assemble(call for call in calls if call.pipeline == name)):
            first_ms = min(first_ms, logged.start_ms)
            # Runs come as they end, so some that are wanted follow the first that is not.
            if count > most + 10_000 or logged.start_ms - first_ms > 1000 * (span_s + 600):
                return
            if (script := scripts.replaying(logged, rng)) is not None:
                yield logged.start_ms, script

    span_s = options.replay_seconds * options.speed
    with logs.calls_in(options.replay, tally := Tally()) as calls:
        found = sorted(due(), key=lambda each: each[0])
    if not tally.calls:
        fail(logs.why_empty(options.replay, asdict(tally)))
    if not found:
        fail(f"The logs have no call to the scenario's stages of pipeline {name!r}.")
    timed = [((at_ms - found[0][0]) / 1000 / options.speed, script) for at_ms, script in found]
    timed = [each for each in timed if each[0] <= options.replay_seconds][: options.runs]
    if len(timed) > _MAX_REPLAYED:
        fail(f"At most {_MAX_REPLAYED:,} runs can be replayed at once. Choose a part with --runs or --seconds.")
    say(f"Replaying {len(timed):,} runs over {timed[-1][0]:,.0f} s.")
    if scripts.lengthened:
        say(f"{scripts.lengthened:,} logged answers had been shortened. Each is asked for at its request's own limit.")
    return timed


async def _require_gateway(url: str, loaded: Loaded, name: str) -> None:
    plan = loaded.plan
    headers, code = plan.key_header(name), None
    try:
        with HttpClient() as client:
            async with asyncio.timeout(_START_S):
                while True:
                    try:
                        reply = await client.fetch(f"{url}/{name}/", headers)
                        break
                    except NoConnection:  # a script may have started it only just now
                        await asyncio.sleep(0.2)
        if h.first(reply.headers, h.OUTCOME):
            code = orjson.loads(reply.body).get("code")
    except NoTls:
        fail(f"The certificate of {url} is not trusted. Name its authority's file in SSL_CERT_FILE.")
    except (Failure, TimeoutError, ValueError):
        fail(f"No gateway answers at {url}. Start `gateway serve`, or give --url, or --direct.")
    if code == "invalid_key" and loaded.unset:
        fail(f"The gateway wants a key, and the plan's {', '.join(loaded.unset)} is not set here.")
    if code != "unknown_stage" and (path := urlsplit(url).path):
        fail(f"--url takes the gateway's own address. Leave out {path}.")
    if code != "unknown_stage":
        why = {"invalid_key": "refuses the plan's key", "unknown_pipeline": f"has no pipeline {name!r}"}
        fail(f"What answers at {url} {why.get(code or '', 'is not the port that applications call')}.")
