"""RISK is 1 if TEXT mentions a password, and otherwise 0."""

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        texts = [pb.get_input_tensor_by_name(request, "TEXT").as_numpy()[0] for request in requests]
        return [pb.InferenceResponse([pb.Tensor("RISK", np.float32([b"password" in text]))]) for text in texts]
