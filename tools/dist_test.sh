#!/usr/bin/env bash
# Usage: tools/dist_test.sh CONFIG CHECKPOINT PROCESSES [OPTIONS OF test.py]
# On several machines, also set NNODES, NODE_RANK, MASTER_ADDR and PORT on each.
set -euo pipefail
[ $# -ge 3 ] || { echo "usage: $0 CONFIG CHECKPOINT PROCESSES [OPTION...]" >&2; exit 2; }

exec bash "$(dirname "$0")/launch.sh" "$3" test.py "$1" "$2" "${@:4}"
