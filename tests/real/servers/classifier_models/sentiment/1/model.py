"""DistilBERT, tuned on SST-2. Its "negative" stands for unsafe. A text past its 512 tokens is an error."""

import os
from pathlib import Path

import torch
import triton_python_backend_utils as pb
from transformers import AutoModelForSequenceClassification, AutoTokenizer


class TritonPythonModel:
    def initialize(self, _):
        torch.set_num_threads(1)
        folder = Path(os.environ["DIR"], "sst2")
        self.tokenizer = AutoTokenizer.from_pretrained(folder)
        self.model = AutoModelForSequenceClassification.from_pretrained(folder).eval()

    def execute(self, requests):
        return [pb.InferenceResponse([pb.Tensor("PROBS", self.probabilities(each))]) for each in requests]

    def probabilities(self, request):
        texts = [text.decode() for (text,) in pb.get_input_tensor_by_name(request, "TEXT").as_numpy()]
        with torch.inference_mode():
            return self.model(**self.tokenizer(texts, padding=True, return_tensors="pt")).logits.softmax(-1).numpy()
