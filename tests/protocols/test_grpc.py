"""What the gateway knows of Triton's and Qdrant's messages, held against their clients' own definitions."""

import numpy
import pytest
import tritonclient.grpc as triton
from qdrant_client import grpc as qdrant
from qdrant_client.grpc import collections_service_pb2, points_service_pb2, snapshots_service_pb2
from tritonclient.grpc import service_pb2

from gateway.core import Priority, Request, Traits
from gateway.core.bodies.body import Body, dump
from gateway.core.bodies.upload import Upload
from gateway.core.failures import Rejected
from gateway.protocols import PROTOCOLS
from gateway.protocols.grpc import GRPC_PROTOCOLS
from gateway.protocols.http.protocol import Role

TRITON, QDRANT = GRPC_PROTOCOLS["triton"], GRPC_PROTOCOLS["qdrant"]
INFER = "/inference.GRPCInferenceService/ModelInfer"
POINTS = points_service_pb2.DESCRIPTOR.services_by_name["Points"]
NEAREST = {"query": {"nearest": {"dense": {"data": [1]}}}}


def request_for(route, message):
    raw = message if isinstance(message, bytes) else message.SerializeToString()
    return Request("POST", route, route, "", [], Upload(0), body=Body(raw))


def to_points(name, **fields):
    method = POINTS.methods_by_name[name]
    return request_for(f"/qdrant.Points/{name}", getattr(qdrant, method.input_type.name)(**fields))


def methods_with(role, protocol, *modules):
    services = [service for module in modules for service in module.DESCRIPTOR.services_by_name.values()]
    routes = (f"/{service.full_name}/{method.name}" for service in services for method in service.methods)
    return {route.rpartition(".")[2] for route in routes if protocol.role("POST", route) is role}


def test_only_the_methods_that_control_a_server_are_the_operators():
    memory = {
        f"{kind}SharedMemory{verb}" for kind in ("System", "Cuda") for verb in ("Status", "Register", "Unregister")
    }
    controls = memory | {"RepositoryModelLoad", "RepositoryModelUnload", "TraceSetting", "LogSettings"}
    assert methods_with(Role.OPERATOR, TRITON, service_pb2) == {f"GRPCInferenceService/{name}" for name in controls}
    modules = points_service_pb2, collections_service_pb2, snapshots_service_pb2
    cluster = {f"Collections/{name}" for name in ("UpdateCollectionClusterSetup", "CreateShardKey", "DeleteShardKey")}
    snapshots = {f"Snapshots/{verb}Full" for verb in ("Create", "List", "Delete")}
    assert methods_with(Role.OPERATOR, QDRANT, *modules) == cluster | snapshots
    deletions = {"Collections/Delete", "Snapshots/Delete", "Points/DeleteVectorName"}
    assert methods_with(Role.DESTRUCTIVE, QDRANT, *modules) == deletions


@pytest.mark.parametrize("name", [method.name for method in POINTS.methods])
@pytest.mark.parametrize(("own", "sent"), [(None, 3), (1, 1), (60, 3)])
def test_only_qdrants_reads_repeat_and_each_gets_its_own_timeout_field(name, own, sent):
    QDRANT.read_message(request := to_points(name, collection_name="docs", timeout=own))
    is_write = name.startswith(("Upsert", "Delete", "Update", "Set", "Overwrite", "Clear", "Create"))
    assert request.repeatable is not is_write
    if not is_write:
        kind, edited = (
            getattr(qdrant, POINTS.methods_by_name[name].input_type.name),
            QDRANT.forwarded(request, None, 2.1, None),
        )
        assert kind.FromString(edited.body.raw) == kind(collection_name="docs", timeout=sent)


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("Query", NEAREST, {}),
        ("Query", {"prefetch": [{}], "offset": 0}, {}),
        ("Search", {}, {}),
        ("QueryBatch", {"query_points": [NEAREST] * 2}, {"result": [{}, {}]}),
        ("SearchBatch", {"search_points": [{}] * 3}, {"result": [{}] * 3}),
        ("QueryGroups", NEAREST, {"result": {}}),
        ("Query", {}, None),
        ("Query", {"query": {"order_by": {"key": "at"}}}, None),
        ("QueryBatch", {"query_points": [NEAREST, NEAREST | {"offset": 10}]}, None),
        *((name, {"offset": 10}, None) for name in ("Search", "Recommend", "Discover")),
        *((name, {}, None) for name in ("Count", "Scroll", "Get")),
    ],
)
def test_skip_is_an_empty_result_for_a_search_but_never_for_a_page_or_a_count(name, fields, expected):
    reply, answer = (
        QDRANT.neutral_answer(to_points(name, **fields), Traits()),
        getattr(qdrant, POINTS.methods_by_name[name].output_type.name),
    )
    assert (reply and answer.FromString(reply.body)) == (None if expected is None else answer(**expected))


def test_a_random_sample_is_not_cached():
    sample = {"query": {"sample": "Random"}}
    queries = NEAREST, sample, {"prefetch": [{"prefetch": [sample]}]}
    assert [QDRANT.is_cacheable(to_points("Query", **each)) for each in queries] == [True, False, False]
    assert not QDRANT.is_cacheable(to_points("QueryBatch", query_points=[NEAREST, sample]))


@pytest.mark.parametrize(
    ("fields", "sequence", "repeats"),
    [
        ({}, None, True),
        ({"parameters": {"sequence_id": {"int64_param": 0}}}, None, True),
        ({"parameters": {"sequence_id": {"int64_param": 42}}}, 42, False),
        ({"parameters": {"sequence_id": {"string_param": "call-7"}}}, "call-7", False),
        ({"inputs": [{}, {"parameters": {"shared_memory_region": {"string_param": "r"}}}]}, None, False),
        ({"outputs": [{"parameters": {"shared_memory_region": {"string_param": "r"}}}]}, None, False),
    ],
)
def test_a_sequence_has_its_http_id_and_neither_it_nor_shared_memory_repeats(fields, sequence, repeats):
    TRITON.read_message(request := request_for(INFER, service_pb2.ModelInferRequest(**fields)))
    over_http = PROTOCOLS["triton"].sequence([], Body(dump({"parameters": {"sequence_id": sequence}})))
    assert (request.sequence, request.repeatable) == (over_http, repeats)


@pytest.mark.parametrize(("own_us", "sent_us"), [(0, 500_000), (1000, 1000), (9_000_000, 500_000)])
def test_forwarding_changes_only_the_priority_and_the_timeout(own_us, sent_us):
    def message(priority, timeout_us):
        parameters = {"priority": priority, "timeout": {"int64_param": timeout_us}, "own": {"bool_param": False}}
        inputs = [
            {"name": "x", "shape": [1], "contents": {"fp32_contents": [1.5]}, "parameters": {"a": {"double_param": 1}}}
        ]
        return service_pb2.ModelInferRequest(
            model_name="m", parameters=parameters, inputs=inputs, raw_input_contents=[b""]
        )

    sent = TRITON.forwarded(request_for(INFER, message({"int64_param": 1}, own_us)), Priority.LOW, 0.5, None)
    assert service_pb2.ModelInferRequest.FromString(sent.body.raw) == message({"uint64_param": 3}, sent_us)


def test_a_message_that_cannot_be_read_is_neither_repeated_nor_sent_unedited():
    TRITON.read_message(request := request_for(INFER, b"\x22\x7f"))
    with pytest.raises(Rejected, match="not valid protobuf"):
        TRITON.forwarded(request, Priority.LOW, None, None)
    assert not request.repeatable


@pytest.mark.parametrize(
    ("datatype", "data"),
    [
        ("BOOL", [True, False]),
        ("INT8", [-1, 2]),
        ("UINT64", [1 << 63, 0]),
        ("FP16", [0.5, 2]),
        ("FP32", [[0.25, 1]]),
        ("BYTES", ["é", ""]),
    ],
)
def test_static_json_reads_as_tensors(datatype, data):
    static = {"outputs": [{"name": "OUT", "datatype": datatype, "shape": [1, 2], "data": data}]}
    reply = TRITON.json_answer(request_for(INFER, service_pb2.ModelInferRequest(model_name="m", id="7")), static)
    result = triton.InferResult(service_pb2.ModelInferResponse.FromString(reply.body))
    expected = [text.encode() for text in data] if datatype == "BYTES" else numpy.ravel(data).tolist()
    assert result.as_numpy("OUT").tolist() == [expected]
    assert (result.get_response().model_name, result.get_response().id) == ("m", "7")


def test_a_static_answer_keeps_its_parameters():
    static = {"outputs": [], "parameters": {"degraded": True, "rank": -1, "score": 0.5, "why": "late"}}
    answer = service_pb2.ModelInferResponse.FromString(TRITON.json_answer(request_for(INFER, b""), static).body)
    sent = {key: getattr(each, each.WhichOneof("parameter_choice")) for key, each in answer.parameters.items()}
    assert repr(sorted(sent.items())) == repr(sorted(static["parameters"].items()))


LARGE = service_pb2.ModelInferRequest(
    model_name="m", parameters={"sequence_id": {"int64_param": 7}}, raw_input_contents=[b"a", bytes(2 << 20), b""]
).SerializeToString()


@pytest.mark.parametrize(
    "more", [b"", b"\x48\xff\x01\x51" + bytes(8) + b"\x5d" + bytes(4), b"\x4b\x4c", b"\x48\x00" * 5000], ids=len
)
def test_a_large_message_is_read_and_edited_like_a_small_one(more):
    TRITON.read_message(request := request_for(INFER, LARGE + more))
    expected = service_pb2.ModelInferRequest.FromString(LARGE + more)
    expected.model_name = "other"
    assert service_pb2.ModelInferRequest.FromString(TRITON.with_model(request, "other").body.raw) == expected
    assert request.sequence == b"7"


@pytest.mark.parametrize("more", [b"\x3a\x05ab", b"\x48", b"\x48" + b"\xff" * 20, b"\x4f"])
def test_a_large_message_that_is_broken_is_not_edited(more):
    with pytest.raises(Rejected):
        TRITON.with_model(request_for(INFER, LARGE + more), "other")
