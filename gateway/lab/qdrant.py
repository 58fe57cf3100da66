"""A simulated Qdrant server. Every collection exists and holds the same few passages."""

import asyncio

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from gateway.core.bodies.body import Document, parse
from gateway.lab.randomness import Chance, Latency

_PASSAGES = (
    "Orders leave the warehouse within two working days.",
    "An unopened item can be returned for thirty days.",
    "Refunds go back to the card that paid.",
    "Tracking numbers arrive by email once a parcel is collected.",
    "The warranty covers parts and labour for two years.",
)


def qdrant_app(latency: Latency, chance: Chance) -> FastAPI:
    app = FastAPI(openapi_url=None)

    @app.get("/")
    async def version() -> Document:
        return {"title": "simulated qdrant", "version": "1.21.0"}

    @app.get("/healthz")
    @app.get("/livez")
    @app.get("/readyz")
    async def health() -> Response:
        return Response("ok", media_type="text/plain")

    @app.get("/collections")
    async def collections() -> Document:
        return {"result": {"collections": [{"name": "docs"}]}, "status": "ok", "time": 0.0}

    @app.get("/collections/{_name}/exists")
    async def exists(_name: str) -> Document:
        return {"result": {"exists": True}, "status": "ok", "time": 0.0}

    @app.post("/collections/{_name}/points/query")
    async def query(_name: str, request: Request) -> Response:
        asked = parse(await request.body())
        limit = asked.get("limit", 10) if asked is not None else None
        if asked is None or not isinstance(limit, int) or limit < 1:
            return JSONResponse({"status": {"error": "Format error in JSON body"}, "time": 0.0}, 400)
        rng = chance.of_timing(request)
        took_s = sum(latency.draw(rng))
        await asyncio.sleep(took_s)
        found = rng.sample(range(len(_PASSAGES)), min(limit, len(_PASSAGES)))
        points: list[Document] = [
            {"id": index, "version": 0, "score": round(0.9 - 0.07 * rank, 2)} for rank, index in enumerate(found)
        ]
        if asked.get("with_payload"):
            points = [point | {"payload": {"text": _PASSAGES[point["id"]]}} for point in points]
        return JSONResponse({"result": {"points": points}, "status": "ok", "time": took_s})

    return app
