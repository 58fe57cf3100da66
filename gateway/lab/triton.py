"""A simulated Triton server with one model. It reads and writes JSON or binary tensors."""

import asyncio
import struct
from collections.abc import Callable, Sequence
from random import Random
from typing import NamedTuple

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from gateway.core.bodies.body import Document, dump, parse
from gateway.lab.randomness import Chance, Latency
from gateway.lab.server_metrics import TritonMetrics, expose

_JSON_LENGTH = "inference-header-content-length"


class Model(NamedTuple):
    name: str
    output: str
    datatype: str  # BYTES or FP32
    predict: Callable[[Random], Sequence[str | float]]


def triton_app(model: Model, latency: Latency, chance: Chance) -> FastAPI:
    app, metrics = FastAPI(openapi_url=None), TritonMetrics(model.name)
    expose(app, metrics.registry)

    def unknown(name: str) -> Response | None:
        return None if name == model.name else JSONResponse({"error": f"Request for unknown model: '{name}'"}, 404)

    @app.get("/v2/health/{_kind}")
    async def health(_kind: str) -> Response:
        return Response()

    @app.get("/v2")
    async def server_metadata() -> Document:
        return {"name": "simulated-triton", "version": "2", "extensions": ["binary_tensor_data"]}

    @app.get("/v2/models/{name}/ready")
    async def ready(name: str) -> Response:
        return unknown(name) or Response()

    @app.get("/v2/models/{name}")
    async def metadata(name: str) -> Response:
        inputs = [{"name": "TEXT", "datatype": "BYTES", "shape": [1]}]
        outputs = [{"name": model.output, "datatype": model.datatype, "shape": [-1]}]
        about = {"name": name, "versions": ["1"], "platform": "python", "inputs": inputs, "outputs": outputs}
        return unknown(name) or JSONResponse(about)

    @app.post("/v2/models/{name}/infer")
    @app.post("/v2/models/{name}/versions/1/infer")
    async def infer(name: str, request: Request) -> Response:
        raw, length = await request.body(), request.headers.get(_JSON_LENGTH, "")
        asked = parse(raw[: int(length)] if length.isdecimal() else raw)
        if refusal := unknown(name):
            return refusal
        if asked is None or not isinstance(asked.get("inputs"), list):
            return JSONResponse({"error": "The request must be a JSON object with `inputs`."}, 400)
        rng = chance.of_timing(request)
        delay = latency.draw(rng)
        # Like the real one, it finishes work whose caller has left.
        metrics.pending += 1
        await asyncio.sleep(delay.queue_s)
        metrics.pending -= 1
        await asyncio.sleep(delay.work_s)
        metrics.answered(*delay)
        values = [value for _ in range(_rows(asked["inputs"])) for value in model.predict(rng)]
        return _answer(model, values, binary=_wants_binary(asked))

    return app


def _rows(inputs: list[object]) -> int:
    match inputs:
        case [{"shape": [int(rows), *_]}, *_] if 1 <= rows <= 4096:
            return rows
    return 1


def _wants_binary(asked: Document) -> bool:
    outputs = asked.get("outputs")
    for place in [asked, *(outputs if isinstance(outputs, list) else [])]:
        match place:
            case {"parameters": dict(given)} if given.get("binary_data_output") or given.get("binary_data"):
                return True
    return False


def _answer(model: Model, values: Sequence[str | float], *, binary: bool) -> Response:
    head = {"model_name": model.name, "model_version": "1"}
    output = {"name": model.output, "datatype": model.datatype, "shape": [len(values)]}
    if not binary:
        return JSONResponse(head | {"outputs": [output | {"data": values}]})
    tensor = b"".join(
        struct.pack("<I", len(value.encode())) + value.encode() if isinstance(value, str) else struct.pack("<f", value)
        for value in values
    )
    document = dump({**head, "outputs": [{**output, "parameters": {"binary_data_size": len(tensor)}}]})
    return Response(
        document + tensor, headers={_JSON_LENGTH: str(len(document))}, media_type="application/octet-stream"
    )
