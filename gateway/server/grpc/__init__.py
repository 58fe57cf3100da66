"""The gRPC listener, over grpc.aio. It needs the extra `grpc`, so it is imported only for a plan that uses it."""
