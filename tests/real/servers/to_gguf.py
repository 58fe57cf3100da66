"""Convert SmolLM2 (bf16 safetensors) to a Q8_0 GGUF. Needs only `gguf`.

usage: python to_gguf.py MODEL_DIR OUT.gguf
"""

import json
import sys
from pathlib import Path

import gguf
import numpy as np

src, out = Path(sys.argv[1]), sys.argv[2]
cfg = json.loads((src / "config.json").read_text())
heads, kv_heads = cfg["num_attention_heads"], cfg["num_key_value_heads"]
w = gguf.GGUFWriter(out, "llama")
w.add_block_count(cfg["num_hidden_layers"])
w.add_context_length(cfg["max_position_embeddings"])
w.add_embedding_length(cfg["hidden_size"])
w.add_feed_forward_length(cfg["intermediate_size"])
w.add_head_count(heads)
w.add_head_count_kv(kv_heads)
w.add_rope_freq_base(cfg["rope_theta"])
w.add_rope_dimension_count(cfg["hidden_size"] // heads)
w.add_layer_norm_rms_eps(cfg["rms_norm_eps"])
w.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)

tok = json.loads((src / "tokenizer.json").read_text())
vocab = tok["model"]["vocab"]
special = {t["id"] for t in tok["added_tokens"]}
w.add_tokenizer_model("gpt2")
w.add_tokenizer_pre("smollm")
w.add_token_list(sorted(vocab, key=vocab.get))
w.add_token_types([gguf.TokenType.CONTROL if i in special else gguf.TokenType.NORMAL for i in range(len(vocab))])
gguf.SpecialVocab(src, load_merges=True).add_to_gguf(w)
w.add_add_bos_token(False)

raw = (src / "model.safetensors").read_bytes()
size = int.from_bytes(raw[:8], "little")
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, cfg["num_hidden_layers"])
for name, meta in json.loads(raw[8 : 8 + size]).items():
    if name == "__metadata__":
        continue
    assert meta["dtype"] == "BF16"
    lo, hi = (8 + size + n for n in meta["data_offsets"])
    t = (np.frombuffer(raw[lo:hi], np.uint16).astype(np.uint32) << 16).view(np.float32)
    t = t.reshape(meta["shape"])
    if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp interleaves rotary pairs
        n = heads if "q_proj" in name else kv_heads
        t = t.reshape(n, 2, -1, t.shape[1]).swapaxes(1, 2).reshape(t.shape)
    new = names.get_name(name, try_suffixes=(".weight",))
    if t.ndim == 2:
        q8 = gguf.GGMLQuantizationType.Q8_0
        w.add_tensor(new, gguf.quantize(t, q8), raw_dtype=q8)
    else:
        w.add_tensor(new, t)
w.write_header_to_file()
w.write_kv_data_to_file()
w.write_tensors_to_file()
w.close()
