"""What both sides of the gateway know of gRPC. None of it needs the extra `grpc`."""

from gateway.core.grpc.messages import EMPTY_MESSAGE, HEALTH_CHECK, SERVING, longest_message
from gateway.core.grpc.metadata import MAX_METADATA_BYTES, as_headers, as_metadata
from gateway.core.grpc.status import Code, code_for, code_in, http_status, message_in, status_trailers

# fmt: off
__all__ = [
    "EMPTY_MESSAGE", "HEALTH_CHECK", "MAX_METADATA_BYTES", "SERVING", "Code", "as_headers", "as_metadata", "code_for",
    "code_in", "http_status", "longest_message", "message_in", "status_trailers",
]
# fmt: on
