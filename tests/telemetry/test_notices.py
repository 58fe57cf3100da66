"""Notices reach standard error, and never wait for it."""

import os
import sys

from gateway.telemetry.stderr import unblocking_stderr


def test_notices_do_not_wait_for_a_pipe_that_nobody_reads_yet(monkeypatch):
    reading, writing = os.pipe()
    notices = [f"notice {number} \N{EM DASH} {'x' * 1000}" for number in range(500)]  # more than a pipe holds
    with os.fdopen(reading, encoding="utf-8") as reader, os.fdopen(writing, "w") as stderr:
        monkeypatch.setattr(sys, "stderr", stderr)
        with unblocking_stderr():
            for notice in notices:
                print(notice, file=sys.stderr)
            assert [reader.readline().rstrip() for _ in notices] == notices
        assert sys.stderr is stderr
