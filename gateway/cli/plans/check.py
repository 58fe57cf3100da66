"""`gateway check`: where a plan's time goes."""

from collections.abc import Iterator
from pathlib import Path

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from gateway.cli.common import load_or_fail
from gateway.cli.output import new_console
from gateway.plan.loading.load import load
from gateway.plan.problems import show_ms
from gateway.plan.schedule import Schedule, schedule
from gateway.plan.schema.pipeline import Pipeline, Stage
from gateway.plan.schema.plan import Plan


def run(plan_file: Path, *, live: bool) -> None:
    plan, warnings, *_ = load_or_fail(lambda: load(plan_file))
    console = new_console()
    for name, pipeline in plan.pipelines.items():
        _show(console, name, pipeline, schedule(pipeline, plan.upstreams))
    for line in (*_capacity(plan), *_access(plan)):
        console.print(line)
    for warning in warnings:
        console.print(f"Warning: {warning}", style="yellow")
    counted = "" if not warnings else ", with 1 warning" if len(warnings) == 1 else f", with {len(warnings)} warnings"
    console.print(f"{plan_file} is valid{counted}.")
    if live:
        from gateway.cli.plans.probe import probe_all

        probes = probe_all(plan)
        for probe in probes:
            console.print(str(probe), style="green" if probe.works else "red")
        if not all(probe.works for probe in probes):
            raise typer.Exit(2)


def _show(console: Console, name: str, pipeline: Pipeline, times: Schedule) -> None:
    console.print(f"Pipeline {name}: {show_ms(pipeline.budget_ms)}, {pipeline.mode} mode", style="bold")
    if pipeline.entry:
        console.print(f"Entry: /{name}/entry goes to {pipeline.entry}")
    if pipeline.correlate:
        console.print(f"Runs are also named by {pipeline.correlate}")
    if pipeline.tenant:
        console.print(f"Tenants are told apart by {pipeline.tenant}")
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in ("stage", "upstream", "budget", "share", "min", "max", "on failure", "notes"):
        is_number = heading in ("budget", "share", "min", "max")
        table.add_column(heading, justify="right" if is_number else "left", overflow="fold", no_wrap=is_number)
    for stage in pipeline.stages:
        time, figures = times.stages[stage.name], ["-"] * 4
        if time.budget_ms is not None:
            budget, share = "auto: " * time.is_auto + _ms(time.budget_ms), f"{time.budget_ms / pipeline.budget_ms:.1%}"
            most = _ms(times.most_ms(stage.name)) if stage.upstream else "-"
            figures = [budget, share, _ms(0 if stage.optional else time.min_ms), most]
        upstream = stage.upstream or "(application)"
        table.add_row(stage.name, upstream, *figures, _on_failure(pipeline, stage), _notes(pipeline, stage))
    console.print(table, soft_wrap=False)
    if any(time.is_auto for time in times.stages.values()):
        rest = f", and {times.takes_the_rest} takes the rest" if times.takes_the_rest else ""
        console.print(f"Auto budgets start as shown, and are learned from calls{rest}. /status has those in force.")
    if times.chain_ms:
        console.print(f"Longest chain: {' > '.join(times.longest_chain)} = {_ms(times.chain_ms)}")
    console.print(f"Buffer: {_ms(times.buffer_ms)} ({times.buffer_ms / pipeline.budget_ms:.1%})")
    percentiles = (f"{name} {show_ms(target_ms)}" for name, target_ms in pipeline.targets.percentiles_ms.items())
    console.print(f"Targets: {', '.join([*percentiles, f'{pipeline.targets.on_time * 100:g}% answered on time'])}\n")


def _ms(time_ms: float) -> str:
    return show_ms(round(time_ms, 1 if time_ms >= 10 else 3))  # shares of a budget are seldom round


def _capacity(plan: Plan) -> Iterator[str]:
    def slots(limit: object) -> str:
        return "an automatic limit" if limit == "auto" else f"{limit} at once"

    for name, pool in plan.pools.items():
        members = ", ".join(each for each, upstream in plan.upstreams.items() if upstream.pool == name)
        notes = [f", {pool.reserve} reserved for high priority" * bool(pool.reserve), ", preempting" * pool.preempt]
        yield f"Pool {name} ({members}): {slots(pool.max_concurrency)}{''.join(notes)}"
    for name, upstream in plan.upstreams.items():
        count = len(upstream.shards)
        facts = [f"{count} shards, of which {upstream.min_shards or count} must answer"] if count else []
        facts += [slots(upstream.max_concurrency) + " on each" * bool(count)] if upstream.max_concurrency else []
        if facts:
            yield f"Upstream {name}: {'; '.join(facts)}"


def _access(plan: Plan) -> Iterator[str]:
    if plan.store:
        yield f"Store: {plan.store.address}, under the prefix {plan.store.prefix}"
    if plan.auth:
        teams = plan.auth.teams
        exempt = f", except on {' and '.join(plan.auth.open)}" * bool(plan.auth.open)
        yield f"Callers need a key{exempt}; keys in the plan: {sum(len(each.key) for each in teams.values())}"
        for name, team in teams.items():
            if name:
                yield f"Key {name}: weight {team.weight:g}, for {', '.join(team.pipelines or ['all pipelines'])}"
    if plan.tls:
        yield f"Callers use HTTPS, with the certificate {plan.tls.cert}"


def _on_failure(pipeline: Pipeline, stage: Stage) -> str:
    if stage.upstream is None:
        return "-"
    if pipeline.observes(stage):
        return "passes it on"
    steps = (step if isinstance(step, str) else step.upstream or "static" for step in stage.chain)
    return ", ".join(steps) or "fails closed"


def _notes(pipeline: Pipeline, stage: Stage) -> str:
    notes = [
        "optional" if stage.optional else "",
        "until first token" if stage.until == "first_token" else "",
        "" if stage.priority == "normal" else f"{stage.priority} priority",
        f"guarded by {stage.guard.stage}" if stage.guard else "",
        "batched" if stage.batch else "",
        "hedged" if stage.hedge else "",
        "retried" if stage.retry else "",
        f"cached {stage.cache.ttl_s:g} s" if stage.cache and stage.cache.ttl_s else "coalesced" * bool(stage.caching),
        "" if stage.breaker else "no breaker",
        "" if stage.partial else "whole answers only",
        stage.mode if stage.mode not in (None, pipeline.mode) else "",
        "" if stage.after is None else f"after {' and '.join(stage.after) or 'nothing'}",
        f"port {stage.port}" if stage.port else "",
        f"gRPC port {stage.grpc_port}" if stage.grpc_port else "",
        f"owner {stage.owner}" if stage.owner else "",
    ]
    return ", ".join(filter(None, notes))
