"""tritonclient against a real Triton server."""

import httpx
import numpy
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException

from tests.support.rig import Got, one_stage


def client_of(gateway):
    return triton.InferenceServerClient(gateway.url.removeprefix("http://") + "/p/s")


def sleeping(milliseconds, *, binary=True):
    values = numpy.float32([[milliseconds, 1, 2]])
    return [triton.InferInput("INPUT", [1, 3], "FP32").set_data_from_numpy(values, binary_data=binary)]


@pytest.mark.parametrize(("binary", "compression"), [(True, None), (False, None), (True, "gzip")])
def test_tensors_survive(triton_url, serve, binary, compression):
    with client_of(serve(one_stage("triton", 20_000, upstream={"urls": triton_url}))) as client:
        result = client.infer(
            "slow",
            sleeping(0, binary=binary),
            outputs=[triton.InferRequestedOutput("OUTPUT", binary_data=binary)],
            request_compression_algorithm=compression,
            response_compression_algorithm=compression,
        )
    assert result.as_numpy("OUTPUT").tolist() == [[0, 2, 4]]


def test_metadata_passes_errors_are_readable_and_the_repository_is_guarded(triton_url, serve):
    with client_of(serve(one_stage("triton", 20_000, upstream={"urls": triton_url}))) as client:
        assert client.is_server_ready() and client.get_model_metadata("slow")["name"] == "slow"
        with pytest.raises(InferenceServerException, match="unknown model"):
            client.infer("missing", sleeping(0))
        with pytest.raises(InferenceServerException, match="allow"):
            client.unload_model("slow")
        with pytest.raises(InferenceServerException, match="p/s"):
            client.infer("slow", sleeping(1500), headers={"X-Remaining-Budget-Ms": "100"})


def test_a_static_answer_reads_as_tensors(triton_url, serve):
    answer = {"model_name": "slow", "outputs": [{"name": "OUTPUT", "datatype": "FP32", "shape": [1, 1], "data": [0.5]}]}
    plan = one_stage("triton", 100, upstream={"urls": triton_url}, fallback=[{"static": {"json": answer}}])
    with client_of(serve(plan)) as client:
        assert client.infer("slow", sleeping(1500)).as_numpy("OUTPUT").tolist() == [[0.5]]


def test_generate_stream_is_cut_and_then_generate_is_capped_from_its_pace(triton_url, serve):
    gateway = serve(one_stage("triton", 2000, upstream={"urls": triton_url}))
    url, body = f"{gateway.url}/p/s/v2/models/writer/generate", {"text_input": "Hi", "max_tokens": 400}
    streamed = Got(body=httpx.post(f"{url}_stream", json=body | {"stream": True}, trust_env=False).content)
    assert streamed.events[0]["text_output"] == " word" and streamed.events[-1]["finish_reason"] == "length"
    whole = httpx.post(url, json=body, trust_env=False)
    cap = gateway.logged("call", 2)[1]["token_cap"]
    # On a stalling machine the capped answer may still be late; it is never silently short.
    assert cap < 100 and whole.headers["x-budget-outcome"] in ("partial", "timeout")
    assert whole.status_code == 504 or whole.json()["text_output"] == " word" * cap
