"""A thin HTTP front on qdrant-client's own local mode. It is not the Qdrant server, which has no package.

usage: python qdrant_front.py PORT
"""

import sys
from importlib.metadata import version

import uvicorn
from fastapi import FastAPI
from qdrant_client import QdrantClient, models

app = FastAPI()
local = QdrantClient(":memory:")


def answer(result):
    return {"result": result, "status": "ok", "time": 0.0}


@app.get("/")
async def about():
    return {"title": "qdrant-client local mode", "version": version("qdrant-client")}


@app.get("/collections/{name}/exists")
async def exists(name: str):
    return answer({"exists": local.collection_exists(name)})


@app.get("/collections/{name}")
async def describe(name: str):
    return answer(local.get_collection(name))


@app.put("/collections/{name}")
async def create(name: str, asked: models.CreateCollection):
    return answer(local.create_collection(name, asked.vectors))


@app.put("/collections/{name}/points")
async def upsert(name: str, asked: models.PointsList):
    return answer(local.upsert(name, asked.points))


@app.post("/collections/{name}/points/query")
async def query(name: str, asked: models.QueryRequest):
    return answer(local.query_batch_points(name, [asked])[0])


@app.post("/collections/{name}/points/query/batch")
async def query_batch(name: str, asked: models.QueryRequestBatch):
    return answer(local.query_batch_points(name, asked.searches))


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
