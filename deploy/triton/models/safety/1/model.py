"""A keyword rule in the place of your classifier: RISK is 1 if TEXT mentions a password, and otherwise 0."""

from __future__ import annotations  # Triton adds its classes to `pb` only after it has imported this file

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests: list[pb.InferenceRequest]) -> list[pb.InferenceResponse]:
        batches = [pb.get_input_tensor_by_name(request, "TEXT").as_numpy() for request in requests]
        risks = [np.float32([[b"password" in text.lower()] for (text,) in batch]) for batch in batches]
        return [pb.InferenceResponse([pb.Tensor("RISK", each)]) for each in risks]
