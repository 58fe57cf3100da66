"""OUTPUT = 2 * INPUT, after sleeping INPUT[0][0] milliseconds (the batch's largest)."""

import time

import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        xs = [pb.get_input_tensor_by_name(r, "INPUT").as_numpy() for r in requests]
        time.sleep(max(0.0, *(float(x.flat[0]) for x in xs)) / 1000)
        return [pb.InferenceResponse([pb.Tensor("OUTPUT", x * 2)]) for x in xs]
