"""Run the makers' `vllm` wheel (CUDA kernels only) on a CPU, for tests.

Replaces the missing C++ CPU kernels with plain PyTorch. The HTTP server,
scheduler, KV-cache manager and metrics are vLLM's own, unchanged.
Use: `vllm serve ... --worker-cls torch_worker.Worker`. Written for vLLM 0.32.0.
"""

# ruff: noqa: I001
from itertools import pairwise

import torch
import torch.nn.functional as F
from vllm import _custom_ops as ops
from vllm.v1.worker.cpu_worker import CPUWorker  # vLLM wants this imported first
from vllm.v1.worker.block_table import BlockTable
from vllm.model_executor.layers import utils as layer_utils


def slot_mapping(starts, positions, block_table, slots, block_size):
    starts = starts.tolist()
    for i, (lo, hi) in enumerate(pairwise(starts)):
        pos = positions[lo:hi]
        slots[lo:hi] = block_table[i, pos // block_size] * block_size + pos % block_size


def write_cache(key, value, key_cache, value_cache, slots, *_, **__):
    size = key_cache.shape[2]
    block, offset = slots // size, slots % size
    key_cache[block, :, offset] = key[: len(slots)]
    value_cache[block, :, offset] = value[: len(slots)]


def attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, scale, causal, block_table, **_):
    starts, size = query_start_loc.tolist(), key_cache.shape[2]
    for i, n in enumerate(seq_lens.tolist()):
        lo, hi = starts[i], starts[i + 1]
        blocks = block_table[i, : -(-n // size)]
        k, v = (c.transpose(0, 1).index_select(1, blocks).flatten(1, 2)[None, :, :n] for c in (key_cache, value_cache))
        mask = None
        if causal and hi - lo > 1:
            mask = torch.ones(hi - lo, n, dtype=torch.bool).tril(n - (hi - lo))
        q = query[lo:hi].transpose(0, 1)[None]
        out = F.scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
        output[lo:hi] = out[0].transpose(0, 1)


def gumbel_argmax(logits, seeds):
    noise = torch.empty_like(logits)
    for row, seed in zip(noise, seeds.tolist(), strict=True):
        row.exponential_(generator=torch.Generator().manual_seed(seed))
    return (logits - noise.log()).argmax(-1)


layer_utils.check_cpu_sgl_kernel = lambda *_: False  # would pick a C++ kernel on AMX CPUs
torch.ops._C.greedy_argmax = lambda logits: logits.argmax(-1).view(-1)
torch.ops._C.fused_gumbel_argmax = gumbel_argmax
torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.compute_slot_mapping_kernel_impl = slot_mapping
BlockTable.compute_slot_mapping = lambda self, num_reqs, starts, positions: slot_mapping(
    starts, positions, self.block_table.gpu, self.slot_mapping.gpu, self.block_size
)
ops.cpu_attn_get_scheduler_metadata = lambda **_: None
ops.cpu_attn_reshape_and_cache = write_cache
ops.cpu_attention_with_kv_cache = attention


class Worker(CPUWorker):
    pass
