"""Thin HTTP and gRPC fronts on qdrant-client's own local mode. It is not the Qdrant server, which has no package.

usage: python qdrant_front.py PORT [GRPC_PORT]
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import grpc
import uvicorn
from fastapi import FastAPI
from qdrant_client import QdrantClient, models
from qdrant_client import grpc as stubs
from qdrant_client.conversions.conversion import GrpcToRest, RestToGrpc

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


class About(stubs.QdrantServicer):
    def HealthCheck(self, asked, context):
        return stubs.HealthCheckReply(title="qdrant-client local mode", version=version("qdrant-client"))


class Collections(stubs.CollectionsServicer):
    def Create(self, asked, context):
        vectors = GrpcToRest.convert_vectors_config(asked.vectors_config)
        return stubs.CollectionOperationResponse(result=local.create_collection(asked.collection_name, vectors))


class Points(stubs.PointsServicer):
    def Upsert(self, asked, context):
        result = local.upsert(asked.collection_name, list(map(GrpcToRest.convert_point_struct, asked.points)))
        return stubs.PointsOperationResponse(result=RestToGrpc.convert_update_result(result))

    def Query(self, asked, context):
        if not local.collection_exists(asked.collection_name):
            context.abort(grpc.StatusCode.NOT_FOUND, f"Collection {asked.collection_name} not found")
        (found,) = local.query_batch_points(asked.collection_name, [GrpcToRest.convert_query_points(asked)])
        return stubs.QueryResponse(result=map(RestToGrpc.convert_scored_point, found.points))


if __name__ == "__main__":
    if sys.argv[2:]:
        over_grpc = grpc.server(ThreadPoolExecutor(1))
        stubs.add_QdrantServicer_to_server(About(), over_grpc)
        stubs.add_CollectionsServicer_to_server(Collections(), over_grpc)
        stubs.add_PointsServicer_to_server(Points(), over_grpc)
        over_grpc.add_insecure_port(f"127.0.0.1:{sys.argv[2]}")
        over_grpc.start()
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning")
