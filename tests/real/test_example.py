"""examples/rag, unchanged, with all three clients."""

import os
import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "rag"


def test_the_rag_application_answers_and_its_calls_share_one_run(llm, triton_url, qdrant_url, serve):
    urls = {"RETRIEVAL_URL": qdrant_url, "GENERATION_URL": llm.url, "SAFETY_URL": triton_url}
    gateway = serve(EXAMPLE / "plan.yaml", BUDGET_MS="10s", **urls)
    environment = os.environ | {"GATEWAY_ADDRESS": gateway.url.removeprefix("http://")}
    command = [sys.executable, EXAMPLE / "app.py", "What does the warranty cover?"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    answer, _, source = done.stdout.partition("\n\nSource: ")
    assert answer.strip() and source.strip() == "The warranty covers parts and labour for two years."
    (run,) = gateway.logged("run", 1)
    assert [stage["stage"] for stage in run["stages"]] == ["retrieval", "generation", "safety"]
    assert run["on_time"] and run["result"] != "failed"
