#!/usr/bin/env bash
# Counts the tracer's instructions for each of PyTorch's block reports, with callgrind. Needs no GPU.
#
#     instructions.sh PATH/TO/vramscope
set -euo pipefail
vramscope=$(realpath "$1")
doubles=$(realpath "$(dirname "$0")/../doubles")
python=$(python3 -c 'import sys; print(sys.executable)')
cd "$(mktemp -d)"
trap 'rm -r "$PWD"' EXIT

cc -O2 -shared -fPIC -o libcuda.so.1 "$doubles/traced_cuda.c"
cc -O2 -shared -fPIC -o libc10.so -DCORE "$doubles/traced_pool.c"
cc -O2 -shared -fPIC -o libc10_cuda.so "$doubles/traced_pool.c"
cp "$doubles/../traced/prelude.py" .
cat >job.py <<'PYTHON'
from prelude import *
def nested(depth): nested(depth - 1) if depth > 2 else churn(1 << 40, MiB, int(sys.argv[2]))
nested(int(sys.argv[1]))
PYTHON

total() {
    PYTHONHASHSEED=0 LD_LIBRARY_PATH=$PWD XDG_STATE_HOME=$PWD "${@:3}" \
        valgrind -q --tool=callgrind --callgrind-out-file=counts "$python" job.py "$1" "$2" 2>/dev/null
    awk '/^totals:/ { print $2 }' counts
}

# What 10,000 more allocations and frees add.
extra() {
    echo $(($(total "$1" 11000 "${@:2}") - $(total "$1" 1000 "${@:2}")))
}

untraced=$(extra 5)
for frames in 5 30; do
    echo "$frames Python frames: $((($(extra $frames "$vramscope" run --no-tui --) - untraced) / 20000)) instructions an event"
done
