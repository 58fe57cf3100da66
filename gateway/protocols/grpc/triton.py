"""Triton over gRPC. The fields are those of its grpc_service.proto."""

import re

from gateway.core import Priority, Reply, Request, Trace, Traits
from gateway.core.bodies.body import Document, dump, short_name
from gateway.core.bodies.tensor_data import tensor_of
from gateway.protocols.grpc.messages import Message, declare, edited, parsed
from gateway.protocols.grpc.protocol import Grpc
from gateway.protocols.http.protocol import Role

SERVICE = "/inference.GRPCInferenceService/"

_INFER, _STREAM = f"{SERVICE}ModelInfer", f"{SERVICE}ModelStreamInfer"
_ABOUT_A_MODEL = re.compile(f"{SERVICE}Model(Ready|Metadata|Config|Statistics)")
_STATUS = re.compile(f"{SERVICE}(Server(Live|Ready|Metadata)|RepositoryIndex)|{_ABOUT_A_MODEL.pattern}")
_MODEL = {"model_name": (1, "string"), "model_version": (2, "string")}
_MESSAGES = declare(
    Parameter={
        "bool": (1, "bool"),
        "int64": (2, "int64"),
        "string": (3, "string"),
        "double": (4, "double"),
        "uint64": (5, "uint64"),
    },
    Input={"parameters": (4, "map Parameter")},
    RequestedOutput={"parameters": (2, "map Parameter")},
    Output={
        "name": (1, "string"),
        "datatype": (2, "string"),
        "shape": (3, "repeated int64"),
        "parameters": (4, "map Parameter"),
    },
    AboutModel=_MODEL,
    Request={
        **_MODEL,
        "id": (3, "string"),
        "parameters": (4, "map Parameter"),
        "inputs": (5, "repeated Input"),
        "outputs": (6, "repeated RequestedOutput"),
    },
    Response={
        **_MODEL,
        "id": (3, "string"),
        "parameters": (4, "map Parameter"),
        "outputs": (5, "repeated Output"),
        "contents": (6, "repeated bytes"),
    },
)
_Request = _MESSAGES["Request"]
_PARAMETER_FIELDS = {bool: "bool", int: "int64", float: "double"}


class TritonGrpc(Grpc):
    has_sequences = True

    def _role_of(self, route: str) -> Role:
        return Role.STAGE if route in (_INFER, _STREAM) else Role.SIDE if _STATUS.fullmatch(route) else Role.OPERATOR

    def is_unary(self, route: str) -> bool:
        return route == _INFER or bool(_STATUS.fullmatch(route)) or super().is_unary(route)

    def is_session(self, route: str) -> bool:
        return route == _STREAM

    def read_message(self, request: Request) -> None:
        if request.route != _INFER:
            request.repeatable = bool(_STATUS.fullmatch(request.route))
        elif (message := parsed(_Request, request.body)) is not None:
            tensors = *message.inputs, *message.outputs
            request.sequence = _sequence_of(message)
            shares_memory = any("shared_memory_region" in tensor.parameters for tensor in tensors)
            request.repeatable = request.sequence is None and not shares_memory

    def with_model(self, request: Request, model: str) -> Request | None:
        def rename(message: Message) -> None:
            if message.model_name or request.route != f"{SERVICE}ModelStatistics":  # with no name, it is about all
                message.model_name = model
                message.ClearField("model_version")  # it belongs to the model that was replaced

        names_one = request.route in (_INFER, _STREAM) or _ABOUT_A_MODEL.fullmatch(request.route)
        return edited(request, _MESSAGES["AboutModel"], rename) if names_one else None

    def finishes_abandoned(self, request: Request) -> bool:
        return request.sequence is not None  # which the transport does not cancel

    def forwarded(self, request: Request, priority: Priority | None, left_s: float | None, trace: Trace) -> Request:
        def state(message: Message) -> None:
            parameters = message.parameters
            if priority is not None:
                parameters["priority"].Clear()
                parameters["priority"].uint64 = priority + 1
            # A timeout would end a whole sequence, and a stream's requests have no allowance.
            if left_s is not None and request.route == _INFER and request.sequence is None:
                own_us, left_us = parameters["timeout"].int64, max(int(left_s * 1e6), 1)
                parameters["timeout"].Clear()
                parameters["timeout"].int64 = own_us if 0 < own_us < left_us else left_us

        return edited(request, _Request, state)

    def neutral_answer(self, request: Request, traits: Traits) -> Reply | None:
        return None

    def json_answer(self, request: Request, document: Document) -> Reply | None:
        asked = parsed(_Request, request.body) or _Request()
        stated = {"model_name": asked.model_name, "model_version": "", "id": asked.id}
        names = {key: str(document.get(key) or own) for key, own in stated.items()}
        answer = _MESSAGES["Response"](**names, parameters=_parameters_of(document))
        for output in document["outputs"]:
            name, datatype, shape, raw = tensor_of(output)
            answer.outputs.add(name=name, datatype=datatype, shape=shape, parameters=_parameters_of(output))
            answer.contents.append(raw)
        return Reply(200, [], answer.SerializeToString())


def _parameters_of(part: Document) -> dict[str, Message]:
    stated = part.get("parameters", {}).items()
    return {key: _MESSAGES["Parameter"](**{_PARAMETER_FIELDS.get(type(each), "string"): each}) for key, each in stated}


def _sequence_of(message: Message) -> bytes | None:
    """The id as JSON writes it, so that a sequence has the same replica over HTTP."""
    stated = message.parameters.get("sequence_id")
    sequence = stated and (stated.int64 or stated.uint64 or short_name(stated.string))
    return dump(sequence) if sequence else None
