#!/bin/sh
# usage: DIR=... PORT=... GRPC_PORT=... [ENVIRONMENT=...] start_triton.sh; triton_models/ lies beside this file
BIN="$DIR/${ENVIRONMENT:-triton}/bin"
PY="$BIN/python"
SITE=$("$PY" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
VER=$("$PY" -c 'import sysconfig; print(sysconfig.get_python_version())')
T="$SITE/pytriton/tritonserver"
# The backend looks for its stub next to itself; the wheel ships one per Python version.
ln -sf "$T/python_backend_stubs/$VER/triton_python_backend_stub" "$T/backends/python/"
export LD_LIBRARY_PATH=$("$PY" -c 'import sysconfig; print(sysconfig.get_config_var("LIBDIR"))')
# The stub finds its packages through python3 on PATH. With NumPy 2, outputs come back empty.
export PATH="$BIN:$PATH"
P=${PORT:-18020}
HERE=$(cd "$(dirname "$0")" && pwd)
exec "$T/bin/tritonserver" --model-repository "$HERE/triton_models" \
  --model-repository "$HERE/../../../deploy/triton/models" \
  --backend-directory "$T/backends" --http-address 127.0.0.1 --http-port "$P" \
  --grpc-address 127.0.0.1 --grpc-port "${GRPC_PORT:-18021}" --allow-metrics false "$@"
