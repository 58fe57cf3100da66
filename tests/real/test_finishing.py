"""`finish` against real servers: where a shortened answer ends, and streams that go on after their replica is lost."""

import contextlib
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import httpx
import pytest

from tests.support.rig import one_stage

STORY = [{"role": "user", "content": "Tell me a very long story about a lighthouse."}]
ASKED = {"model": "smol", "messages": STORY, "temperature": 0}
STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def ask(url, body, on_text=lambda: None):
    answer = SimpleNamespace(text="", ids=set(), finishes=[], note={}, usage=None)
    with httpx.stream("POST", f"{url}/v1/chat/completions", json=body, trust_env=False, timeout=150) as response:
        assert response.status_code == 200, response.read()
        events = (line[6:] for line in response.iter_lines() if line.startswith("data: {"))
        for part in map(json.loads, events if body.get("stream") else [response.read()]):
            assert "error" not in part, part
            answer.ids.add(part["id"])
            answer.note |= part.get("x_budget", {})
            answer.usage = part.get("usage") or answer.usage
            for choice in part["choices"]:
                answer.finishes += filter(None, [choice.get("finish_reason")])
                if text := choice.get("delta", choice.get("message")).get("content"):
                    answer.text += text
                    on_text()
    return answer


@contextlib.contextmanager
def relays_that_drop_one_stream(url, after_events):
    """Two addresses for one server. The first stream through either breaks off."""
    first_stream = threading.Lock()

    class Relay(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            options = {"content": body, "headers": {"Content-Type": "application/json"}, "trust_env": False}
            with httpx.stream(self.command, url + self.path, timeout=150, **options) as response:
                kind = response.headers.get("Content-Type", "text/plain")
                is_doomed, events = "event-stream" in kind and first_stream.acquire(blocking=False), 0
                self.send_response(response.status_code)
                for header in (("Content-Type", kind), ("Transfer-Encoding", "chunked"), ("Connection", "close")):
                    self.send_header(*header)
                self.end_headers()
                for chunk in response.iter_bytes():
                    self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
                    if is_doomed and (events := events + chunk.count(b"data: ")) >= after_events:
                        return
                self.wfile.write(b"0\r\n\r\n")

        def log_request(self, *_):
            pass

        do_GET = do_POST = relay

    with contextlib.ExitStack() as cleanup:
        relays = [cleanup.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Relay)) for _ in range(2)]
        for relay in relays:
            threading.Thread(target=relay.serve_forever).start()
            cleanup.callback(relay.shutdown)
        yield [f"http://127.0.0.1:{relay.server_port}" for relay in relays]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_shortened_answer_ends_at_a_sentence(llm, serve, streamed):
    # The guessed pace ends it at a cap of about 100 tokens, however fast the machine is.
    plan = one_stage("openai", 120_000, upstream={"urls": llm.url}, tokens={"ms_per_token": 1100}, finish={})
    answer = ask(f"{serve(plan).url}/p/s", ASKED | {"ignore_eos": True} | (STREAMED if streamed else {}))
    print(f"\n{llm.name}: {answer.note}, {answer.usage}, ...{answer.text[-60:]!r}")
    assert answer.finishes == ["length"] and answer.note["cut"] and answer.note["ending"] == "sentence"
    assert re.search(r"[.!?][\"']?\s*\Z", answer.text) and len(answer.text.split()) > 20


def test_a_continued_answer_equals_the_undisturbed_one(llm, serve):
    body = ASKED | STREAMED | {"max_tokens": 32}
    undisturbed = ask(llm.url, body)
    with relays_that_drop_one_stream(llm.url, after_events=12) as urls:
        answer = ask(f"{serve(one_stage('openai', 120_000, upstream={'urls': urls}, finish={})).url}/p/s", body)
    print(f"\n{llm.name}: {answer.note}, {answer.usage}, {answer.text!r}")
    assert answer.note["continued"] and len(answer.ids) == 1
    assert (answer.text, answer.finishes) == (undisturbed.text, undisturbed.finishes)
    for count in ("prompt_tokens", "completion_tokens", "total_tokens"):
        assert answer.usage[count] == undisturbed.usage[count]


def test_killing_a_replica_fails_no_stream(llama_pair, serve):
    doomed, survivor = llama_pair
    gateway = serve(one_stage("openai", 120_000, upstream={"urls": [doomed.url, survivor.url]}, finish={}))
    words = [threading.Semaphore(0) for _ in range(4)]  # so many that the survivor has a slot for each

    def stream(number):
        messages = [{"role": "user", "content": f"Tell me a very long story about lighthouse number {number}."}]
        body = ASKED | STREAMED | {"messages": messages, "max_tokens": 150, "ignore_eos": True}
        return ask(f"{gateway.url}/p/s", body, words[number].release)

    with ThreadPoolExecutor(len(words)) as workers:
        running = [workers.submit(stream, number) for number in range(len(words))]
        assert all(each.acquire(timeout=60) for each in words for _ in range(8))
        doomed.process.kill()
        answers = [each.result() for each in running]

    lines = gateway.logged("call", len(answers))
    hit = sum(line["attempts"][0]["replica"] == doomed.url for line in lines)
    print(f"\n{hit} of {len(answers)} streams met the killed replica: {[(each.note, each.usage) for each in answers]}")
    assert all(len(each.ids) == len(each.finishes) == 1 for each in answers)
    assert sum(bool(each.note.get("continued")) for each in answers) == hit > 0
