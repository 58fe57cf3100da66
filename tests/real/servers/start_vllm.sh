#!/bin/sh
# usage: DIR=... start_vllm.sh [more vllm flags]; torch_worker.py lies beside this file
export PYTHONPATH="$(cd "$(dirname "$0")" && pwd)" VLLM_TARGET_DEVICE=cpu
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1
export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export VLLM_CPU_OMP_THREADS_BIND=nobind OMP_NUM_THREADS=1 VLLM_USE_V2_MODEL_RUNNER=0
export VLLM_ENABLE_V1_MULTIPROCESSING=0  # no separate worker process that the engine busy-polls
exec "$DIR/vllm/bin/vllm" serve "${MODEL:-$DIR/smol}" --served-model-name "${NAME:-smol}" \
  --host 127.0.0.1 --port "${PORT:-18000}" --worker-cls torch_worker.Worker \
  --enforce-eager -cc '{"custom_ops":["none"]}' --dtype bfloat16 \
  --max-model-len "${MAX_LEN:-2048}" --max-num-seqs 4 --kv-cache-memory-bytes 268435456 "$@"
