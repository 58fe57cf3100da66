"""A load's figures in words and tables."""

from collections.abc import Iterator

from gateway.analysis.report import Figures
from gateway.cli import report_blocks
from gateway.cli.blocks import Block, Heading, Table, Words, counted, ms, share

_MOST_PROBLEMS = 5


def of_load(figures: Figures) -> Iterator[Block]:
    way = "straight to the upstreams" if figures["direct"] else "through the gateway"
    yield Words(f"{figures['rate_per_s']:,.3g} runs a second for {figures['seconds']:,.0f} s, {way}.")
    yield from _doubts(figures)
    yield from report_blocks.of_pipeline(figures["pipeline"], figures)
    goodput, whole = figures["goodput_per_s"], figures["whole_goodput_per_s"]
    yield Words(f"Goodput: {goodput:,.2f} runs a second on time, {whole:,.2f} of them whole.")
    if figures["tokens"]:
        yield Words(f"Tokens delivered: {figures['tokens']:,}, of which {figures['tokens_on_time']:,} in runs on time.")
    yield from _problems(figures)
    yield from report_blocks.of_checks(figures)


def _problems(figures: Figures) -> Iterator[Block]:
    for problem in figures["problems"][:_MOST_PROBLEMS]:
        calls = counted(problem["calls"], "call")
        yield Words(
            f"{problem['stage']}: {calls} ended as {problem['outcome']}. The first: {problem['example']}", "bad"
        )


def _doubts(figures: Figures) -> Iterator[Block]:
    if figures["interrupted"]:
        yield Words("It was stopped early.", "warn")
    if not figures["kept_up"]:
        unsent = f", and {counted(figures['not_started'], 'run')} never started" * bool(figures["not_started"])
        yield Words(
            f"This command could not keep up: its own timers were {ms(figures['own_lag_p99_ms'])} late at p99{unsent}. "
            "The times include that. Lower the rate, or run it on a machine of its own.",
            "bad",
        )


def of_search(document: Figures) -> Iterator[Block]:
    rows: list[list[str | Words]] = [
        [
            f"{step['asked_per_s']:,.3g}",
            f"{step['runs']:,}",
            *(share(step[key], step["runs"]) for key in ("on_time", "whole")),
            *(ms(step[key]) for key in ("p50_ms", "p99_ms")),
            Words(", ".join(step["missed_targets"]), "bad"),
        ]
        for step in sorted(document["steps"], key=lambda step: step["asked_per_s"])
    ]
    yield Table(["runs a second", "runs", "on time", "whole", "p50", "p99", "missed"], rows, (6,))
    yield from _doubts(last := document["steps"][-1])
    if (best := document["at_capacity"]) is None:
        yield Heading(
            "No rate that was tried meets the targets." if document["missed_at_per_s"] else "No rate was judged."
        )
        yield from _problems(last)
        return
    bound = "Capacity" if document["missed_at_per_s"] else "Capacity is at least"
    yield Heading(
        f"{bound}: {document['capacity_per_s']:,.3g} runs a second, {share(best['whole'], best['runs'])} of them whole."
    )
    if best["verdict"] == "too_few":
        yield Words(
            f"That rests on {counted(best['runs'], 'run')}, too few for the tail. Raise --seconds to be sure.", "warn"
        )
