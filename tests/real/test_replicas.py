"""Two real llama-server replicas, one of which is killed under load."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai

from tests.support.rig import one_stage

ASKED = {"model": "smol", "max_tokens": 12, "extra_body": {"ignore_eos": True}}


def test_only_calls_already_streaming_from_a_killed_replica_fail(llama_pair, serve):
    doomed, survivor = llama_pair
    gateway = serve(one_stage("openai", 60_000, upstream={"urls": [doomed.url, survivor.url]}, retry={}))
    client = openai.OpenAI(base_url=f"{gateway.url}/p/s/v1", api_key="none", max_retries=0)
    stop, results = threading.Event(), {}

    def keep_asking(worker):
        for number in range(1000):
            run, streamed, words = f"{worker}-{number}", worker % 2 == 0, []
            messages = [{"role": "user", "content": f"Tell story {run}."}]
            try:
                answer = client.chat.completions.create(
                    messages=messages, stream=streamed, extra_headers={"X-Budget-Id": run}, **ASKED
                )
                for chunk in answer if streamed else []:
                    words.append(chunk)  # noqa: PERF402 (what came before an error must be kept)
                results[run] = "answered"
            except openai.APIError:
                results[run] = "broke off" if words else "failed"
            if stop.is_set():
                return

    with ThreadPoolExecutor(6) as workers:
        running = [workers.submit(keep_asking, worker) for worker in range(6)]
        try:
            gateway.logged("call", 6)
            while "llamacpp:requests_processing 0" in httpx.get(f"{doomed.url}/metrics", trust_env=False).text:
                time.sleep(0.02)
            doomed.process.kill()
            gateway.logged("call", len(results) + 18)
        finally:
            stop.set()
        assert [each.result() for each in running] == [None] * 6

    lines = {line["budget_id"]: line for line in gateway.logged("call", len(results))}
    lost = [run for run, result in results.items() if result != "answered"]
    hit = [line for line in lines.values() if line["attempts"][0].get("error") or line["outcome"] == "error"]
    print(f"\n{len(results)} calls, {len(hit)} met the killed replica, {len(lost)} failed")
    assert hit and len(lost) <= 3
    for run in lost:
        assert results[run] == "broke off" and lines[run]["attempts"][-1]["replica"] == doomed.url
