#!/usr/bin/env bash
# Usage: tools/dist_train.sh CONFIG PROCESSES [OPTIONS OF train.py]
# On several machines, also set NNODES, NODE_RANK, MASTER_ADDR and PORT on each.
set -euo pipefail
[ $# -ge 2 ] || { echo "usage: $0 CONFIG PROCESSES [OPTION...]" >&2; exit 2; }

exec bash "$(dirname "$0")/launch.sh" "$2" train.py "$1" "${@:3}"
