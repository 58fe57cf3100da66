#!/bin/sh
# Install real servers for the tests, each once, under $REAL_SERVERS_DIR (default: .servers).
# usage: install.sh llama|triton|chroma|vllm ...
set -eu
HERE=$(cd "$(dirname "$0")" && pwd)
DIR=${REAL_SERVERS_DIR:-$HERE/../../../.servers}
PYTHON=${PYTHON:-python3}
mkdir -p "$DIR"
DIR=$(cd "$DIR" && pwd)

# Each server gets its own environment: their pins conflict with one another's and with ours.
environment() {
  name=$1
  shift
  "$PYTHON" -m venv --clear "$DIR/$name"
  "$DIR/$name/bin/pip" install --quiet --disable-pip-version-check "$@"
}

install_model() {
  environment tools huggingface_hub gguf==0.19.0
  "$DIR/tools/bin/hf" download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir "$DIR/smol" \
    --include '*.json' --include '*.txt' --include model.safetensors
}

install_llama() {
  if ! command -v micromamba >/dev/null; then
    echo "llama-server comes from conda-forge, which needs micromamba on PATH." >&2
    exit 1
  fi
  once model
  rm -rf "$DIR/llama"
  micromamba create --quiet -y -p "$DIR/llama" -c conda-forge 'llama.cpp=9222=cpu*'
  "$DIR/tools/bin/python" "$HERE/to_gguf.py" "$DIR/smol" "$DIR/smol-q8.gguf"
}

install_triton() {
  environment triton nvidia-pytriton==0.7.0
}

install_chroma() {
  environment chroma chromadb==1.5.9
}

install_vllm() {
  once model
  environment vllm torch==2.13.0
  "$DIR/vllm/bin/pip" install --quiet --no-deps vllm==0.32.0
  "$DIR/vllm/bin/pip" install --quiet --no-warn-conflicts -r "$HERE/vllm-requirements.txt" torch==2.13.0
}

once() {
  [ -e "$DIR/$1.installed" ] && return
  echo "Installing $1 in $DIR"
  "install_$1"
  touch "$DIR/$1.installed"
}

for server in "$@"; do once "$server"; done
