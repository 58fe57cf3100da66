"""Writes `max_tokens` words, one every 20 ms, with the inputs and output of Triton's LLM back ends."""

import threading
import time

import numpy as np
import triton_python_backend_utils as pb


def write(sender, count, streams):
    def send(text):
        sender.send(pb.InferenceResponse([pb.Tensor("text_output", np.array([text], dtype=object))]))

    for _ in range(count):
        time.sleep(0.02)
        if streams:
            send(" word")
    if not streams:
        send(" word" * count)
    sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


class TritonPythonModel:
    def execute(self, requests):
        for request in requests:
            count, stream = (pb.get_input_tensor_by_name(request, name) for name in ("max_tokens", "stream"))
            arguments = request.get_response_sender(), int(count.as_numpy()[0]), bool(stream and stream.as_numpy()[0])
            threading.Thread(target=write, args=arguments, daemon=True).start()
