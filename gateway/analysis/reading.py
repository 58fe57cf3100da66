"""Reads waterfall logs as people come by them: compressed, from a container's output, among other lines, or torn."""

import codecs
import contextlib
import gzip
import heapq
import io
import json
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO, Any

import orjson

from gateway.analysis.calls import Logged, logged
from gateway.telemetry.waterfall import FORMAT_VERSION

MAX_LINE_BYTES = 4 << 20
MAX_FILES = 500
STANDARD_INPUT = Path("-")

_CHUNK_BYTES = 1 << 17
_OTHER_ARCHIVES = {b"PK\3\4": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"BZh9": "bzip2"}


class BadLog(Exception):
    pass


@dataclass
class Tally:
    calls: int = 0
    other_lines: int = 0  # not the gateway's
    damaged_lines: int = 0
    newer_lines: int = 0  # in a format that this release does not know
    torn_files: int = 0


def size_of(paths: list[Path]) -> int | None:
    """None if it cannot be known before they are read."""
    return sum(path.stat().st_size for path in paths) if all(path.is_file() for path in paths) else None


def read(paths: list[Path], tally: Tally, on_bytes: Callable[[int], object] = lambda _: None) -> Iterator[Logged]:
    """In about the order in which they ended, so that a run whose calls went to several gateways comes together."""
    distinct = list({path if path == STANDARD_INPUT else path.resolve(): path for path in paths}.values())
    if len(distinct) > MAX_FILES:
        raise BadLog(f"At most {MAX_FILES} logs can be read at once. Join those of one gateway with `cat`.")
    with contextlib.ExitStack() as cleanup:
        streams = [_calls(_lines(path, _opened(path, cleanup), tally, on_bytes), tally) for path in distinct]
        yield from streams[0] if len(streams) == 1 else heapq.merge(*streams, key=lambda call: call.written_ms)


def _opened(path: Path, cleanup: contextlib.ExitStack) -> IO[bytes]:
    try:
        return sys.stdin.buffer if path == STANDARD_INPUT else cleanup.enter_context(path.open("rb"))
    except OSError as error:
        raise BadLog(f"The log {path} cannot be read: {error.strerror}.") from None


class _Counted(io.RawIOBase):
    def __init__(self, file: IO[bytes], on_bytes: Callable[[int], object]) -> None:
        self._file, self._on_bytes = file, on_bytes

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._file.read(len(buffer))
        buffer[: len(chunk)] = chunk
        self._on_bytes(len(chunk))
        return len(chunk)


def _chunks(path: Path, file: IO[bytes], tally: Tally, on_bytes: Callable[[int], object]) -> Iterator[bytes]:
    buffered = io.BufferedReader(_Counted(file, on_bytes), _CHUNK_BYTES)
    try:
        start = buffered.peek(8)
        if kind := next((name for magic, name in _OTHER_ARCHIVES.items() if start.startswith(magic)), None):
            raise BadLog(f"{path} is a {kind} archive. Only gzip is read: unpack it, or pipe it to `-`.")
        source = gzip.GzipFile(fileobj=buffered) if start.startswith(b"\x1f\x8b") else buffered
        while chunk := source.read1(_CHUNK_BYTES):
            yield chunk
    except (EOFError, zlib.error, gzip.BadGzipFile):
        tally.torn_files += 1
    except OSError as error:
        raise BadLog(f"The log {path} cannot be read: {error.strerror}.") from None


def _lines(path: Path, file: IO[bytes], tally: Tally, on_bytes: Callable[[int], object]) -> Iterator[list[bytes]]:
    rest, decoder, is_first = b"", None, True
    for chunk in _chunks(path, file, tally, on_bytes):
        if is_first and (encoding := json.detect_encoding(chunk)) != "utf-8" and chunk[:4] != b"\0\0\0\0":
            decoder = codecs.getincrementaldecoder(encoding)("replace")  # PowerShell's > writes UTF-16
        is_first, text = False, chunk if decoder is None else decoder.decode(chunk).encode(errors="replace")
        *lines, last = text.replace(b"\r", b"\n").split(b"\n")
        if lines:
            lines[0], rest = rest + lines[0], b""
        if len(rest) < MAX_LINE_BYTES:
            rest += last
        yield lines
    yield [rest]


def _calls(lines: Iterator[list[bytes]], tally: Tally) -> Iterator[Logged]:
    for raw in chain.from_iterable(lines):
        if raw.startswith(b'{"v":1,"event":"run"') and raw.endswith(b"]}"):  # runs are rebuilt from their calls
            continue
        try:
            line = orjson.loads(raw)
            version, event = line["v"], line["event"]
        except (ValueError, TypeError, KeyError):
            if (line := _within(raw, tally)) is None:
                continue
            version, event = line["v"], line["event"]
        if type(version) is not int:
            tally.damaged_lines += 1
        elif version != FORMAT_VERSION:
            tally.newer_lines += 1
        elif event == "call":
            try:
                call = logged(line)
            except (KeyError, TypeError, ValueError, OverflowError):
                tally.damaged_lines += 1
            else:
                tally.calls += 1
                yield call


def _within(raw: bytes, tally: Tally) -> dict[str, Any] | None:
    """The gateway's line, behind a container's name or a time, or wrapped as Docker and journald store it."""
    is_ours = b'"v"' in raw or b'\\"v\\"' in raw
    for start in dict.fromkeys((raw.find(b"{"), raw.rfind(b'{"v":'))) if is_ours else ():
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            line = orjson.loads(raw[start : raw.rfind(b"}") + 1])
            if "v" not in line:
                line = orjson.loads(line.get("log") or line.get("MESSAGE"))
            if isinstance(line, dict) and "v" in line and "event" in line:
                return line
    if is_ours or raw.strip() in (b"{", b'{"', b'{"v'):
        tally.damaged_lines += 1
    elif raw.strip():
        tally.other_lines += 1
    return None
