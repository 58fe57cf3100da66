"""Starts the programs that are measured, and reads what they have used."""

import contextlib
import itertools
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

SERVERS = Path(os.environ.get("REAL_SERVERS_DIR") or Path(__file__).parents[1] / ".servers")

_START_S = 180  # LiteLLM takes up to a minute
_PORTS = itertools.cycle(range(21_000, 30_000))
_CORES = sorted(os.sched_getaffinity(0))


class Program:
    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)

    @property
    def _family(self) -> list[psutil.Process]:
        return [self._process, *self._process.children(recursive=True)]

    def cpu_s(self) -> float:
        """Of all of its threads. The scheduler's own count is exact, where the usual one has steps of 10 ms."""
        counts = (path for each in self._family for path in Path(f"/proc/{each.pid}/task").glob("*/schedstat"))
        return sum(int(path.read_text().split()[0]) for path in counts) / 1e9

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        self._process.suspend()
        try:
            yield
        finally:
            self._process.resume()

    def megabytes(self) -> float:
        return sum(int(each.memory_info().rss) for each in self._family) / 1e6

    def most_megabytes(self) -> float:
        return int(Path(f"/proc/{self._process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    def open_files(self) -> int:
        return self._process.num_fds()


def free_port() -> int:
    """Below the range that the system hands out, or a connection might take it before its program has started."""
    return next(port for port in _PORTS if not _listens(port))


def keep_off_the_proxys_core() -> None:
    os.sched_setaffinity(0, _CORES[1:] or _CORES)


def python(module: str, *arguments: object) -> list[object]:
    return [sys.executable, "-m", module, *arguments]


@contextlib.contextmanager
def running(
    command: list[object], port: int, *, cores: str = "others", environment: Mapping[str, str] | None = None
) -> Iterator[Program]:
    """Once it listens on `port`. A proxy has the first core to itself; `cores` is proxy, others or all."""
    chosen = {"proxy": _CORES[:1], "others": _CORES[1:] or _CORES, "all": _CORES}[cores]
    pinned = ["taskset", "--cpu-list", ",".join(map(str, chosen)), *map(str, command)]
    with tempfile.TemporaryFile() as said:
        process = subprocess.Popen(pinned, stdout=said, stderr=said, env={**os.environ, **(environment or {})})
        try:
            give_up_at = time.monotonic() + _START_S
            while not _listens(port):
                if process.poll() is not None or time.monotonic() > give_up_at:
                    said.seek(0)
                    sys.exit(f"{' '.join(pinned[3:])} did not start:\n{said.read().decode(errors='replace')[-2000:]}")
                time.sleep(0.1)
            yield Program(process.pid)
        finally:
            process.terminate()
            try:
                process.wait(5)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))
