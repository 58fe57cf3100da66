"""Serves the live page: its files, and the figures and waterfalls that it asks for."""

from importlib.resources import files
from typing import Literal

import orjson
from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse

from gateway.telemetry.recorder import Recorder
from gateway.telemetry.rolling_stats import MAX_SAMPLES, WINDOW_S

_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    # Ids come from callers. With this, even a slip in the page could run and load nothing of theirs.
    "content-security-policy": "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
    "vary": "accept",
}


def live_page(recorder: Recorder) -> APIRouter:
    router = APIRouter()
    contents = {file.name: file.read_bytes() for file in (files("gateway.server.admin") / "page").iterdir()}

    @router.get("/")
    async def index(request: Request) -> Response:
        if "text/html" in request.headers.get("accept", ""):
            return await asset("index.html")
        return JSONResponse(["/healthz", "/readyz", "/metrics", "/status"], headers=_HEADERS)

    @router.get("/page/data")
    async def data(
        pipeline: str, order: Literal["latest", "slowest", "degraded"] = "latest", search: str = ""
    ) -> Response:
        if pipeline not in recorder.stats:
            raise HTTPException(404, "There is no such pipeline.")
        stats, history = recorder.stats[pipeline], recorder.history[pipeline]
        if search:  # whoever holds an id may not know its pipeline
            waterfalls = [waterfall for each in recorder.history.values() for waterfall in each.latest(search)]
        else:
            waterfalls = getattr(history, order)()
        in_trouble = [name for name, each in recorder.stats.items() if name != pipeline and each.is_in_trouble()]
        document = {
            "window_s": WINDOW_S,
            "most_samples": MAX_SAMPLES,
            "in_trouble": in_trouble,
            "runs": stats.of_runs(),
            "stages": stats.of_stages(),
            "tenants": recorder.tenants[pipeline].figures(),
            "waterfalls": [{"run": each.run, "calls": list(map(orjson.Fragment, each.calls))} for each in waterfalls],
        }
        return Response(orjson.dumps(document), headers=_HEADERS, media_type="application/json")

    @router.get("/page/{name}")
    async def asset(name: str) -> Response:
        if name not in contents:
            raise HTTPException(404)
        return Response(contents[name], headers=_HEADERS, media_type=_MEDIA_TYPES.get(name.rpartition(".")[2]))

    return router
