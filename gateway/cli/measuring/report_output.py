"""Formats the results of `gateway report` as text and tables."""

from collections.abc import Iterator

from gateway.analysis.critical_path import APPLICATION, PARTS
from gateway.analysis.distribution import PERCENTILES
from gateway.analysis.report import Figures
from gateway.cli.output import Block, Heading, Table, Tone, Words, budget_use, counted, ms, share

_BAR_CELLS, _TENANTS_SHOWN = 40, 20
_PART_NAMES = {"queue": "the queue", "retries": "retries and fallbacks", "first_token": "the wait for a first token"}
_PART_MARKS = {"queue": ".", "retries": "x", "first_token": "-", "generation": "=", "answer": "#"}
_SKIPPED = {
    "other_lines": ("line", "from other programs"),
    "damaged_lines": ("line", "torn or damaged"),
    "newer_lines": ("line", "in a newer format"),
    "torn_files": ("compressed file", "cut short"),
    "sessions": ("session", "over WebSocket or gRPC"),
}
_TONES: dict[str, Tone] = {"passed": "good", "too_few": "warn", "failed": "bad", "whole": "good", "shortened": "warn"}


def of_reading(read: Figures, name: str = "") -> Iterator[Block]:
    yield Words(f"{name}{counted(read['calls'], 'call')}, from {read['from']} to {read['to']}.")
    if skipped := [f"{counted(read[key], noun)} {why}" for key, (noun, why) in _SKIPPED.items() if read[key]]:
        yield Words(f"Passed over: {', '.join(skipped)}.", "warn")


def of_pipeline(name: str, figures: Figures) -> Iterator[Block]:
    runs = figures["runs"]
    yield Heading(f"Pipeline {name}: {counted(runs, 'run')} against {ms(figures['budget_ms'])}")
    if runs:
        results = ", ".join(f"{share(figures[result], runs)} {result}" for result in ("whole", "shortened", "failed"))
        yield Words(f"{share(figures['on_time'], runs)} answered on time. {results}.")
    if unlinked := figures.get("unlinked_calls"):
        yield Words(f"{counted(unlinked, 'call')} belonged to no run, and count only for their stage.", "warn")
    named = [*figures["stages"].items(), *([("end to end", figures)] if runs else [])]
    yield Table(
        ["stage", "calls", *PERCENTILES, "budget", "p50 use", "p95 use", "p99 use", "not whole"],
        [_times_row(stage, each) for stage, each in named],
    )
    if streamed := [(stage, each) for stage, each in named if each["first_token_p50_ms"] is not None]:
        rows = [[stage, *(ms(each[f"first_token_{rank}_ms"]) for rank in PERCENTILES)] for stage, each in streamed]
        yield Table(["first token", *PERCENTILES], rows)
    yield from _of_tenants(figures["tenants"])
    for stage, each in figures["stages"].items():
        if count := each["kept_off_by_breaker"]:
            yield Words(f"An open breaker kept {counted(count, 'call')} to {stage} from their upstream.", "warn")
        if count := each["outcomes"].get("filtered"):
            yield Words(f"The guard of {stage} objected to {counted(count, 'call')}, which count as shortened.")


def _of_tenants(tenants: list[Figures]) -> Iterator[Block]:
    def row(name: str, group: list[Figures]) -> list[str | Words]:
        requests, on_time, whole = (sum(each[key] for each in group) for key in ("requests", "on_time", "whole"))
        return [name, f"{requests:,}", share(on_time, requests), share(whole, requests)]

    rows = [row(each["name"] or "(none)", [each]) for each in tenants[:_TENANTS_SHOWN]]
    if rest := tenants[_TENANTS_SHOWN:]:
        rows.append(row(f"{len(rest):,} more", rest))
    if rows:
        yield Table(["tenant", "requests", "answered on time", "whole"], rows)


def _times_row(name: str, figures: Figures) -> list[str | Words]:
    calls, use = figures["calls" if "calls" in figures else "runs"], figures["budget_use"] or {}
    judged = ["p50"] if figures.get("fills_allowance") else PERCENTILES
    uses: list[str | Words] = [budget_use(use[rank], is_judged=rank in judged) if use else "-" for rank in PERCENTILES]
    times = (ms(figures[f"{rank}_ms"]) for rank in PERCENTILES)
    return [name, f"{calls:,}", *times, ms(figures["budget_ms"]), *uses, share(calls - figures["whole"], calls)]


def of_slow_runs(slow: Figures | None) -> Iterator[Block]:
    if slow is None:
        return
    yield Heading(f"The mean critical path of the slowest {counted(slow['runs'], 'run')}, from {ms(slow['from_ms'])}")
    parts = [part for part in PARTS if any(row["parts_ms"][part] >= 0.5 for row in slow["critical_path"])]
    rows = [
        [row["stage"], *(ms(row["parts_ms"][part] or None) for part in parts), ms(row["slow_ms"]), ms(row["usual_ms"])]
        for row in slow["critical_path"]
    ]
    yield Table(["stage", *(part.replace("_", " ") for part in parts), "in all", "other runs"], rows)
    blame = slow["blame"]
    who = "The application's own time" if blame["stage"] == APPLICATION else f"Stage {blame['stage']}"
    owner = f" (owner {blame['owner']})" if blame["owner"] else ""
    where = _PART_NAMES.get(blame["grew_most_in"], "generation" if blame["grew_most_in"] == "generation" else "")
    if blame["share_of_excess"]:
        mostly = f", mostly in {where}" * bool(where)
        yield Words(f"{who}{owner} is to blame for {blame['share_of_excess']:.0%} of their extra time{mostly}.")
    yield Words(f"To see the slowest: --run {slow['slowest_ids'][0]}")


def of_observing(figures: Figures) -> Iterator[Block]:
    if figures["would_degrade"] is None:
        return
    yield Heading("What enforcing would have done")
    rows = []
    for name, stage in figures["stages"].items():
        if (would := stage["would"]) is not None:
            outcomes = ", ".join(f"{count:,} {outcome}" for outcome, count in would.items())
            rows.append([name, share(sum(would.values()), stage["calls"]), outcomes])
    yield Table(["stage", "calls that it changes", "their outcomes"], rows, (0, 2))
    if runs := figures["runs"]:
        yield Words(f"{share(figures['would_degrade'], runs)} of the runs would have had a call cut or replaced.")


def of_capacity(rows: list[Figures], growth: float) -> Iterator[Block]:
    def needed(row: Figures, when: str) -> Words:
        fits = row[f"fits{when}"]
        return Words(f"{row[f'needed{when}']:,}{' (too many)' * (fits is False)}", "bad" if fits is False else "")

    yield Heading("Capacity: the calls at once that each upstream needs (rate x p99)")
    cells: list[list[str | Words]] = []
    for row in rows:
        name = row["name"] + f" ({', '.join(row['upstreams'])})" * (row["upstreams"] != [row["name"]])
        measured = f"{row['rate_per_s']:,.1f}", ms(row["p99_ms"])
        cells.append([name, *measured, str(row["limit"] or "-"), needed(row, ""), needed(row, "_after_growth")])
    yield Table(["upstream or pool", "a second", "p99", "limit", "now", f"at {growth - 1:+.0%}"], cells)


def of_checks(document: Figures) -> Iterator[Block]:
    """Yield the table of checks: every target, and the baseline comparisons that are end to end or fail."""
    checks = [
        check
        for check in document["checks"]
        if check["verdict"] == "failed" or check["is_required"] or (check["stage"] is None and check["samples"])
    ]
    if not checks:
        return
    yield Heading("Checks")
    yield Table(["of", "figure", "measured", "against", "", "verdict"], list(map(_check_row, checks)), (0, 1, 4, 5))
    failed = [" ".join(map(str, _check_row(check)[:2])) for check in checks if check["verdict"] == "failed"]
    words = {
        "passed": "Passed.",
        "failed": f"Failed: {', '.join(dict.fromkeys(failed))}.",
        "too_few": "Too few samples to tell, which is not a pass.",
    }
    yield Words(words[document["verdict"]], _TONES[document["verdict"]])


def _check_row(check: Figures) -> list[str | Words]:
    shown = ms if check["figure"].endswith("_ms") else share
    verdict = {
        "passed": "met" if check["against"] == "target" else "no worse",
        "failed": "missed" if check["against"] == "target" else "worse",
        "too_few": f"too few: {check['samples']:,} of {check['needed']:,}",
    }[check["verdict"]]
    return [
        "/".join(filter(None, (check["pipeline"], check["stage"]))),
        check["figure"].removesuffix("_ms").replace("_", " "),
        shown(check["measured"]),
        shown(check["reference"]),
        check["against"],
        Words(verdict, _TONES[check["verdict"]]),
    ]


def of_run(run: Figures) -> Iterator[Block]:
    title = f"Run {run['id']} of {run['pipeline']}, at {run['ts']}"
    yield Heading(f"{title}: {ms(run['elapsed_ms'])} of {ms(run['had_ms'])}, {run['result']}")
    width_ms = max(run["had_ms"], *(call["start_ms"] + call["elapsed_ms"] for call in run["calls"]), 0.001)
    rows: list[list[str | Words]] = []
    for call in run["calls"]:
        cells, at_ms, tone = [" "] * _BAR_CELLS, call["start_ms"], _TONES.get(call["result"], "bad")
        for part, part_ms in (call["parts_ms"] or {"answer": 0}).items():
            first = min(int(at_ms / width_ms * _BAR_CELLS), _BAR_CELLS - 1)
            last = max(min(round((at_ms := at_ms + part_ms) / width_ms * _BAR_CELLS), _BAR_CELLS), first + 1)
            cells[first:last] = _PART_MARKS[part] * (last - first)
        times = map(ms, (call["start_ms"], call["elapsed_ms"], call["allowance_ms"]))
        outcome = call["outcome"] + f" ({call['error']})" * bool(call["error"])
        if call["would"] is not None:
            outcome += ", observed" + f"; enforced: {call['would']}" * (call["would"] != call["outcome"])
        rows.append([call["stage"], Words("".join(["|", *cells, "|"]), tone), *times, Words(outcome, tone)])
    axis = "0" + ms(width_ms).rjust(_BAR_CELLS + 1)
    yield Table(["stage", axis, "start", "took", "allowed", "outcome"], rows, (0, 5))
    yield Words("  ".join(f"{mark} {part.replace('_', ' ')}" for part, mark in _PART_MARKS.items()))
