#!/usr/bin/env bash
# Starts PROCESSES copies of SCRIPT in this folder under torchrun, for dist_train.sh and dist_test.sh.
# The interpreter is $PYTHON, or that of `make setup`, or the one on the PATH.
set -euo pipefail
tools="$(dirname "$0")"
python="$tools/../.venv/bin/python"
[ -x "$python" ] || python=python3

exec "${PYTHON:-$python}" -m torch.distributed.run \
    --nnodes="${NNODES:-1}" --node-rank="${NODE_RANK:-0}" --nproc-per-node="$1" \
    --master-addr="${MASTER_ADDR:-127.0.0.1}" --master-port="${PORT:-29500}" \
    "$tools/$2" "${@:3}" --launcher pytorch
