"""The loop from `init` to the gate on real servers, and `gateway load` beside vLLM's own benchmark.

Run with -s for the figures.
"""

import json
import os
import subprocess
import sys

import httpx
import pytest
from pytest import approx

from tests.real.programs import INSTALLED, output_of
from tests.support.rig import one_stage

WRITES = {"model": "smol", "messages": [{"role": "user", "content": "{{prompt}}"}], "max_tokens": "{{answer_tokens}}"}
WRITES |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
GENERATION = {"path": "/v1/chat/completions", "json": WRITES}

on_llama_server = pytest.mark.parametrize("llm", ["llama-server"], indirect=True)


def gateway(*arguments):
    return json.loads(output_of(sys.executable, "-m", "gateway", *arguments, "--json"))


def scenario_file(folder, prompt_tokens, answer_tokens, **stages):
    mix = [{"prompt_tokens": prompt_tokens, "answer_tokens": answer_tokens}]
    (folder / "scenario.yaml").write_text(json.dumps({"stages": stages, "mix": mix}))
    return folder / "scenario.yaml"


@on_llama_server
def test_the_loop(llm, triton_url, chroma_url, serve, tmp_path):
    kinds = [each["kind"] for each in gateway("init", llm.url, triton_url, chroma_url)["upstreams"]]
    assert kinds == ["openai", "triton", "http"]
    first, plan, log = tmp_path / "first.yaml", tmp_path / "plan.yaml", tmp_path / "waterfall.jsonl"
    gateway("init", f"generation={llm.url}/v1", f"safety={triton_url}", "--budget-ms", 60_000, "--output", first)
    served = serve(first)
    text = {"inputs": [{"name": "TEXT", "datatype": "BYTES", "shape": [1, 1], "data": ["{{answer}}"]}]}
    safety = {"path": "/v2/models/safety/infer", "json": text}
    asked = scenario_file(tmp_path, [4, 12], [2, 8], generation=GENERATION, safety=safety)
    observed = gateway("load", plan, asked, "--url", served.url, "--rate", 2, "--runs", 24)
    served.logged("call", 48)
    reported = gateway("report", log, "--plan", plan)["pipelines"]["chat"]
    assert (observed["whole"], observed["tokens"]) == (24, reported["stages"]["generation"]["tokens"])

    changes = gateway("tune", plan, log, "--output", plan)["pipelines"]["chat"]["changes"]
    assert {(each["stage"], each["key"]) for each in changes} >= {
        ("generation", "tokens.ttft_ms"),
        ("safety", "budget_ms"),
    }
    (before := tmp_path / "before.jsonl").write_bytes(log.read_bytes())
    plan.write_text(plan.read_text().replace("mode: observe", "mode: enforce"))
    while httpx.get(f"{served.admin_url}/status", trust_env=False).json()["pipelines"]["chat"]["mode"] != "enforce":
        assert served.process.poll() is None
    enforced = gateway("load", plan, asked, "--url", served.url, "--replay", before)
    assert enforced["runs"] == 24 and enforced["whole"] >= 20
    command = [sys.executable, "-m", "gateway", "report", log, "--plan", plan, "--baseline", before, "--check"]
    assert subprocess.run(command, capture_output=True).returncode in (1, 3)  # so few runs never pass


@on_llama_server
@pytest.mark.vllm
def test_vllms_benchmark_agrees_about_the_same_traffic(llm, serve, tmp_path):
    served, runs, rate = serve(one_stage("openai", 60_000, upstream={"urls": llm.url})), 40, 0.7
    asked = scenario_file(tmp_path, 32, 16, s=GENERATION)
    ours = gateway(
        "load",
        tmp_path / "plan.yaml",
        asked,
        "--url",
        served.url,
        "--rate",
        rate,
        "--burstiness",
        "inf",
        "--runs",
        runs,
    )
    flags = f"--backend openai-chat --base-url {served.url}/p/s --endpoint /v1/chat/completions --model smol"
    flags += f" --tokenizer {INSTALLED}/smol --dataset-name random --random-input-len 32 --random-output-len 16"
    flags += f" --num-prompts {runs} --request-rate {rate} --burstiness inf --ignore-eos --percentile-metrics ttft,e2el"
    flags += f" --save-result --result-dir {tmp_path} --result-filename theirs.json"
    environment = os.environ | {"VLLM_TARGET_DEVICE": "cpu", "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
    output_of(INSTALLED / "vllm/bin/vllm", "bench", "serve", *flags.split(), env=environment)
    theirs = json.loads((tmp_path / "theirs.json").read_text())
    pairs = {
        "whole": "completed",
        "tokens": "total_output_tokens",
        "first_token_p50_ms": "median_ttft_ms",
        "p50_ms": "median_e2el_ms",
    }
    pairs["goodput_per_s"] = "request_throughput"
    print("\n" + "\n".join(f"{own}: {ours[own]:g} against {theirs[other]:g}" for own, other in pairs.items()))
    assert (ours["whole"], ours["tokens"]) == (theirs["completed"], theirs["total_output_tokens"])
    assert [ours[own] for own in pairs] == approx([theirs[other] for other in pairs.values()], rel=0.5)
