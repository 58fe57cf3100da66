import os
import time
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


def wait_until(condition):
    give_up_at = time.monotonic() + 30
    while not condition() and time.monotonic() < give_up_at:
        time.sleep(0.01)
    assert condition()


@pytest.mark.parametrize("then", ["nothing", "a new file", "a signal"])
def test_after_a_rename_lines_go_to_a_new_file(tmp_path, then):
    path, rotated = tmp_path / "log.jsonl", tmp_path / "log.1"
    writer = LogWriter(path)
    writer.info(b"old")
    wait_until(path.read_bytes)
    path.rename(rotated)
    if then == "a new file":
        path.touch()
    elif then == "a signal":
        writer.reopen()
        wait_until(path.exists)
    writer.info(b"new")
    writer.close()
    assert (rotated.read_bytes(), path.read_bytes()) == (b"old\n", b"new\n")


def test_a_log_that_cannot_be_opened_again_loses_no_line(tmp_path, capsys):
    writer = LogWriter(path := tmp_path / "log.jsonl")
    rotated = path.rename(tmp_path / "log.1")
    path.mkdir()
    writer.info(b"line")
    writer.close()
    assert rotated.read_bytes() == b"line\n" and "cannot be opened again" in capsys.readouterr().err
