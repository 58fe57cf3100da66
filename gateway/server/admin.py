"""The admin port: health, readiness, metrics and the state of the plan."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client.exposition import choose_encoder

from gateway.core.call import Replica
from gateway.core.clock import now, to_ms
from gateway.plan.schedule import schedule
from gateway.plan.schema import Pipeline
from gateway.stack import Endpoint, Stacks
from gateway.telemetry.recorder import Recorder


def admin_app(stacks: Stacks, recorder: Recorder, is_ready: Callable[[], bool]) -> FastAPI:
    # Handlers are coroutines so that they read state on the loop that owns it.
    app = FastAPI(openapi_url=None)
    started_at, own_version = now(), version("latency-budget-gateway")

    @app.get("/")
    async def index() -> list[str]:
        return ["/healthz", "/readyz", "/metrics", "/status"]

    @app.api_route("/healthz", methods=["GET", "HEAD"])
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @app.api_route("/readyz", methods=["GET", "HEAD"])
    async def readyz() -> Response:
        return JSONResponse({"status": "ready"}) if is_ready() else JSONResponse({"status": "not ready"}, 503)

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(recorder.metrics.registry), headers={"content-type": media_type})

    @app.get("/status")
    async def status() -> dict[str, Any]:
        plan = stacks.plan
        return {
            "version": own_version,
            "uptime_s": round(now() - started_at, 1),
            "ready": is_ready(),
            "pipelines": {
                name: _pipeline(pipeline, stacks.endpoints[name]) | {"runs_remembered": len(stacks.runs[name])}
                for name, pipeline in plan.pipelines.items()
            },
            "upstreams": {
                name: {
                    "kind": plan.upstreams[name].kind,
                    "replicas": [_replica(stacks, each) for each in pool.replicas],
                }
                for name, pool in stacks.pools.items()
            },
        }

    return app


def _pipeline(pipeline: Pipeline, endpoints: dict[str, Endpoint]) -> dict[str, Any]:
    times = schedule(pipeline)
    stages = [
        {
            "name": stage.name,
            "upstream": stage.upstream,
            "mode": stage.mode or pipeline.mode,
            "owner": stage.owner,
            "after": times.waits_for[stage.name],
            "optional": stage.optional,
            "budget_ms": stage.budget_ms,
            "min_ms": stage.budget_ms and times.stages[stage.name].min_ms,
            "max_ms": stage.budget_ms and times.stages[stage.name].max_ms,
            "breakers": [
                {"upstream": upstream, "open": breaker.open_for is not None, "cause": breaker.open_for}
                for upstream, breaker in (endpoints[stage.name].breakers if stage.name in endpoints else [])
            ],
        }
        for stage in pipeline.stages
    ]
    return {"budget_ms": pipeline.budget_ms, "buffer_ms": times.buffer_ms, "mode": pipeline.mode, "stages": stages}


def _replica(stacks: Stacks, replica: Replica) -> dict[str, Any]:
    models = {}
    for model, pace in stacks.paces[replica].by_model.items():
        first_token_s, per_token_s = pace.snapshot(now())
        if first_token_s or per_token_s:
            models[model] = {
                "first_token_ms": first_token_s and to_ms(first_token_s),
                "ms_per_token": per_token_s and to_ms(per_token_s),
            }
    state = stacks.pools[replica.upstream].standings[replica].state
    return {"url": replica.url, "state": state, "in_flight": replica.in_flight, "models": models}
