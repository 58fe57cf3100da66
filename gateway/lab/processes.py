"""Runs the `gateway` command as child processes, so that the demo measures the real thing."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

_START_S = 60
_STOP_S = 5
_POLL_S = 0.05


class DidNotStart(Exception):
    pass


class Child:
    def __init__(self, process: subprocess.Popen[bytes], output: Path) -> None:
        self.process = process
        self._output = output

    @property
    def said(self) -> str:
        return self._output.read_text(errors="replace")

    def wait_for(self, pattern: str) -> re.Match[str]:
        for _ in range(int(_START_S / _POLL_S)):
            if found := re.search(pattern, self.said):
                return found
            if self.process.poll() is not None:
                break
            time.sleep(_POLL_S)
        raise DidNotStart(self.said.strip() or "It printed nothing.")

    def server_urls(self) -> dict[str, str]:
        """Return the URLs that `gateway mock` printed, by server name."""
        self.wait_for(r"SMALL_GENERATION_URL=\S+\n")
        return {name.lower(): url for name, url in re.findall(r"(\w+)_URL=(\S+)", self.said)}

    def gateway_urls(self) -> tuple[str, str]:
        """Return the gateway's URL and its admin URL, as `gateway serve` printed them."""
        found = self.wait_for(r"Gateway on (\S+), admin on (\S+)\n")
        return found[1], found[2]


@contextlib.contextmanager
def child(output: Path, *arguments: object, environment: Mapping[str, str] | None = None) -> Iterator[Child]:
    command = [sys.executable, "-m", "gateway", *map(str, arguments)]
    with output.open("wb") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env={**os.environ, **(environment or {})})
    try:
        yield Child(process, output)
    finally:
        # After SIGTERM a gateway would wait for load balancers.
        process.terminate() if sys.platform == "win32" else process.send_signal(signal.SIGINT)
        try:
            process.wait(_STOP_S)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
