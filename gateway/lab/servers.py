"""The simulated servers behind the agent-chat plan."""

from pathlib import Path

from fastapi import FastAPI

from gateway.lab.engine import Speed
from gateway.lab.llm import llm_app
from gateway.lab.qdrant import qdrant_app
from gateway.lab.randomness import Chance, Latency
from gateway.lab.triton import Model, triton_app

PLAN_FILE = Path(__file__).with_name("agent-chat.yaml")

INTENT = Model("intent", "LABEL", "BYTES", lambda rng: [rng.choice(["orders", "returns", "general"])])
SAFETY = Model("safety", "RISK", "FP32", lambda rng: [round(rng.random() / 10, 3)])
EXTRACTION = Model("extraction", "ENTITIES", "BYTES", lambda rng: rng.sample(["order", "parcel", "refund"], 2))


def simulated_servers(seed: int) -> dict[str, FastAPI]:
    """Return the simulated servers by name, in the order of their ports."""
    large = Speed(Latency(140, 0.02, (600, 2400)), ms_per_token=16, slowdown_per_call=0.04)
    small = Speed(Latency(50, 0, (0, 0)), ms_per_token=6, slowdown_per_call=0.02)
    return {
        "intent": triton_app(INTENT, Latency(24, 0.03, (150, 900)), Chance(seed, "intent")),
        "retrieval": qdrant_app(Latency(45, 0.05, (200, 2000)), Chance(seed, "retrieval")),
        "generation": llm_app(large, 48, Chance(seed, "generation")),
        "safety": triton_app(SAFETY, Latency(38, 0.02, (80, 700)), Chance(seed, "safety")),
        "extraction": triton_app(EXTRACTION, Latency(50, 0.04, (150, 1500)), Chance(seed, "extraction")),
        "second_generation": llm_app(large._replace(slow_spell_s=(6, 16)), 48, Chance(seed, "second_generation")),
        "small_generation": llm_app(small, 30, Chance(seed, "small_generation")),
    }
