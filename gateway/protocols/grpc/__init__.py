"""What each kind's calls mean over gRPC. It needs the extra `grpc`, so it is imported only for a plan that uses it."""

from gateway.protocols.grpc.protocol import Grpc
from gateway.protocols.grpc.qdrant import QdrantGrpc
from gateway.protocols.grpc.triton import TritonGrpc

GRPC_PROTOCOLS: dict[str, Grpc] = {"grpc": Grpc(), "qdrant": QdrantGrpc(), "triton": TritonGrpc()}
