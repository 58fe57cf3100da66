"""gRPC's messages, which the gateway carries as bytes."""

HEALTH_CHECK = "/grpc.health.v1.Health/Check"
SERVING = b"\x08\x01"  # its answer, from a server that is ready


class _EmptyMessage(bytes):
    def __bool__(self) -> bool:
        return True


# Each chunk of a gRPC stream is one message. This is one of no bytes, which would otherwise read as the stream's end.
EMPTY_MESSAGE: bytes = _EmptyMessage()


def longest_message(limit_bytes: float) -> int:
    """A limit as the library takes it, in 31 bits."""
    return int(min(limit_bytes, (1 << 31) - 1))
