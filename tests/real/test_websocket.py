"""A real WebSocket client and server, with `gateway serve` between them."""

import threading

import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync import client, server

from tests.support.ports import absent_url
from tests.support.rig import one_stage


def transcribe(session):
    session.send("session.created")
    for audio in session:
        session.send(f"{len(audio)} bytes")


def test_a_session_passes_a_dead_replica_outlives_its_allowance_and_is_one_line(serve):
    with server.serve(transcribe, "127.0.0.1", 0) as speech:
        threading.Thread(target=speech.serve_forever, daemon=True).start()
        upstream = {"urls": [absent_url(), f"127.0.0.1:{speech.socket.getsockname()[1]}"], "health": False}
        gateway = serve(one_stage("openai", 1000, upstream=upstream, until="first_token", idle_ms=2000))
        with client.connect(gateway.url.replace("http", "ws") + "/p/s/v1/realtime", proxy=None) as session:
            assert session.recv() == "session.created"
            session.send(bytes(3200))
            assert session.recv() == "3200 bytes"
            with pytest.raises(ConnectionClosed, match=r"1011.*idle_exceeded"):
                session.recv()
    (line,) = gateway.logged("call", 1)
    assert (line["protocol"], line["decisions"][0]["action"]) == ("websocket", "failover")
    assert line["elapsed_ms"] < 1000 < 2000 < line["total_ms"]
