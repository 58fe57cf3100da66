"""A keyword rule in the place of your classifier: LABEL is the first topic that TEXT mentions, or `general`."""

from __future__ import annotations  # Triton adds its classes to `pb` only after it has imported this file

import numpy as np
import triton_python_backend_utils as pb

TOPICS = {b"return": b"returns", b"refund": b"returns", b"order": b"orders"}


def label(text: bytes) -> bytes:
    return next((topic for word, topic in TOPICS.items() if word in text.lower()), b"general")


class TritonPythonModel:
    def execute(self, requests: list[pb.InferenceRequest]) -> list[pb.InferenceResponse]:
        batches = [pb.get_input_tensor_by_name(request, "TEXT").as_numpy() for request in requests]
        labels = [np.array([[label(text)] for (text,) in batch], dtype=object) for batch in batches]
        return [pb.InferenceResponse([pb.Tensor("LABEL", each)]) for each in labels]
