"""Any gRPC service, and the base of the kinds that know their methods. A call's route is /package.Service/Method."""

from collections.abc import Sequence

from gateway.core import Classification, Reply, Request, Traits, grpc
from gateway.core.bodies.body import Document
from gateway.protocols.http.protocol import HttpProtocol, Role

_STANDARD_SERVICES = ("/grpc.health.", "/grpc.reflection.")
_OVERLOADS = "queue_full queue_timeout queue_too_long later_stage_overloaded gateway_saturated buffers_full"
# Clients try again after UNAVAILABLE. That adds to an overload, but finds another gateway if this one is stopping.
_CODES = dict.fromkeys(_OVERLOADS.split(), grpc.Code.RESOURCE_EXHAUSTED) | {"gateway_stopping": grpc.Code.UNAVAILABLE}


class Grpc(HttpProtocol):
    health_path = grpc.HEALTH_CHECK

    def role(self, method: str, route: str) -> Role:
        return Role.SIDE if route.startswith(_STANDARD_SERVICES) else self._role_of(route)

    def _role_of(self, route: str) -> Role:
        return Role.STAGE

    def is_unary(self, route: str) -> bool:
        return route == grpc.HEALTH_CHECK

    def is_listed(self, method: str, route: str, patterns: Sequence[str]) -> bool:
        """A pattern may name the method without its service."""
        bare = f"/{route.rpartition('/')[2]}"
        return super().is_listed(method, route, patterns) or super().is_listed(method, bare, patterns)

    def locate(self, base_url: str, path: str) -> str:
        return base_url + path

    def with_model(self, request: Request, model: str) -> Request | None:
        return None

    def model(self, request: Request) -> str | None:
        return None

    def classify(self, request: Request, reply: Reply) -> Classification:
        return Classification.of(reply.status)

    def neutral_answer(self, request: Request, traits: Traits) -> Reply | None:
        """A message with every field at its default. To a write, that would mean success."""
        return Reply(200, []) if request.repeatable else None

    def text_answer(self, request: Request, text: str) -> Reply | None:
        return None

    def json_answer(self, request: Request, document: Document) -> Reply | None:
        return None

    def error(self, route: str, status: int, code: str, message: str) -> Reply:
        grpc_code = _CODES.get(code) or grpc.code_for(status)
        trailers = [*grpc.status_trailers(grpc_code, message), (b"x-budget-error", code.encode())]
        return Reply(status, [], trailers=trailers)
