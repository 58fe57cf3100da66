import os
from pathlib import Path

import pytest

from gateway.telemetry import log
from gateway.telemetry.log import LogWriter


def test_lines_are_appended_in_order_even_after_a_torn_one(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_bytes(b'{"torn')
    writer = LogWriter(path)
    for number in range(1000):
        writer.info(b"%d" % number)
    writer.close()
    assert path.read_bytes().split(b"\n") == [b'{"torn', *(b"%d" % number for number in range(1000)), b""]


def test_a_reader_that_stalls_costs_lines_and_never_blocks_the_writer(tmp_path, monkeypatch):
    monkeypatch.setattr(log, "MAX_WAITING_BYTES", 200_000)
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        writer = LogWriter(pipe)
        for _ in range(10_000):
            writer.info(b"x" * 99)
        assert writer.dropped > 0
        os.set_blocking(reader.fileno(), True)
        assert reader.read((10_000 - writer.dropped) * 100) == (b"x" * 99 + b"\n") * (10_000 - writer.dropped)
        writer.close()


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_a_full_disk_is_counted_and_said_once(capsys):
    writer = LogWriter(Path("/dev/full"))
    for _ in range(3):
        writer.info(b"line")
    writer.close()
    assert writer.dropped == 3 and capsys.readouterr().err.count("cannot be written") == 1
