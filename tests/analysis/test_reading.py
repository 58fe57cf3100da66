import gzip
import json
from random import Random

import pytest
from pytest import approx

from gateway.analysis import reading, runs
from gateway.analysis.calls import logged
from gateway.analysis.distribution import Distribution
from gateway.telemetry.percentile import percentile
from tests.support import logs
from tests.support.logs import call

LINES = list(logs.runs(300, search=logs.around(50), answer=logs.around(500)))
CLEAN = logs.text(LINES)


def read(tmp_path, *contents):
    for number, raw in enumerate(contents):
        (tmp_path / str(number)).write_bytes(raw)
    tally = reading.Tally()
    return list(reading.read([tmp_path / str(number) for number in range(len(contents))], tally)), tally


def each_line(wrap):
    return "".join(wrap(line) + "\n" for line in CLEAN.splitlines()).encode()


@pytest.mark.parametrize(
    "raw",
    [
        *(CLEAN.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")),
        *(CLEAN.replace("\n", ending).encode() for ending in ("\r\n", "\r", "\n\n")),
        CLEAN.rstrip().encode(),
        gzip.compress(CLEAN[:5000].encode()) + gzip.compress(CLEAN[5000:].encode()),
        b"\0" * 5000 + CLEAN.encode(),  # after copytruncate
        each_line(lambda line: f"\x1b[36mgateway-1  |\x1b[0m {line}"),
        each_line(lambda line: f"2026-01-05T00:00:00Z stdout F {line}"),
        each_line(lambda line: json.dumps({"log": line + "\n", "stream": "stdout"})),
        each_line(lambda line: json.dumps(json.loads(line), sort_keys=True)),
    ],
    ids=range(14),
)
def test_a_log_reads_the_same_however_it_was_saved(tmp_path, raw):
    assert read(tmp_path, raw) == (list(map(logged, LINES)), reading.Tally(calls=600))


@pytest.mark.parametrize("bom", [b"", b"\xef\xbb\xbf"])
def test_a_byte_that_is_not_utf8_loses_no_call(tmp_path, bom):
    raw = logs.text([call("a", 0, 5, owner="Jos?")]).replace("?", "é").encode("cp1252")
    calls, tally = read(tmp_path, bom + raw)
    assert [each.owner for each in calls] == ["Jos\ufffd"] and tally == reading.Tally(calls=1)


def test_what_cannot_be_used_is_counted(tmp_path):
    odd = [
        call("a", 0, 5) | {"elapsed_ms": "5"},
        call("a", 0, -1),
        call("a", 0, 5, ts="0001-01-01T00:00:00+01:00"),
        call("a", 0, 5, ts="soon"),
        call(7, 0, 5),
        call("a", 0, 5, attempts=[1]),
    ]
    others = "INFO: starting\n[1]\n{}\nnull\n" + "x" * (5 << 20) + "\n" + logs.text([{"v": 2, "event": "call"}])
    _, tally = read(tmp_path, (others + logs.text(odd) + CLEAN + CLEAN[:40]).encode())
    assert tally == reading.Tally(calls=600, other_lines=5, damaged_lines=7, newer_lines=1)


def test_a_gzip_file_that_was_cut_short_gives_what_it_has(tmp_path):
    calls, tally = read(tmp_path, gzip.compress(CLEAN.encode())[:-2000])
    assert 400 < len(calls) < 600 and tally.torn_files == 1


def test_a_run_on_several_gateways_comes_together(tmp_path):
    lines = list(logs.runs(2000, every_ms=1000, search=lambda _: 50, answer=lambda _: 500))
    calls, _ = read(tmp_path, *(logs.text(lines[start::3]).encode() for start in range(3)))
    assert [round(run.elapsed_ms) for run in runs.assemble(calls)] == [550] * 2000


def test_runs_are_let_go_as_the_log_goes_on():
    taken = []
    lines = (taken.append(1) or logged(line) for line in logs.runs(25_000, search=lambda _: 50))
    assert [len(taken) - count for count, _ in enumerate(runs.assemble(lines))][-2000] < 500


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([call("a", 0, 10, linked=False)], [(False, 10)]),
        ([call("a", 0, 10, linked=False), call("b", 20, 10)], [(True, 30)]),
        ([call("a", 0, 10), call("b", 20, 10), call("a", 40, 10), call("a", 5000, 10)], [(True, 5010)]),
        ([call("a", 0, 10), call("b", 20, 10), call("a", 200, 10, since_ms=0)], [(True, 30), (True, 10)]),
        ([call("a", 10, 10, since_ms=30), call("entry", 0, 90)], [(True, 90)]),
        ([call("a", 0, 0, run="", outcome="rejected", status=400)], []),
    ],
)
def test_what_makes_a_run(lines, expected):
    assert [(run.is_linked, round(run.elapsed_ms)) for run in runs.assemble(map(logged, lines))] == expected


@pytest.mark.parametrize(("count", "error"), [(1, 0), (1000, 0), (120_000, 0.001)])
def test_percentiles_are_exact_for_few_and_close_for_many(count, error):
    spread, rng = Distribution(), Random(1)
    for value in (values := [rng.lognormvariate(4, 1) for _ in range(count)]):
        spread.add(value)
    assert len(spread) == count and all(
        spread.percentile(q) == approx(percentile(values, q), error) for q in (0.5, 0.99)
    )


def test_sessions_are_counted_and_left_out(tmp_path):
    calls, tally = read(tmp_path, logs.text([*LINES, call("search", 0, 2, session=True)]).encode())
    assert (len(calls), tally.sessions) == (600, 1)
