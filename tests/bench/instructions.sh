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
def nested(depth): nested(depth - 1) if depth > 2 else churn(1 << 40, MiB, 5000)
nested(int(sys.argv[1]))
PYTHON

count() {
    LD_LIBRARY_PATH=$PWD XDG_STATE_HOME=$PWD "${@:2}" valgrind -q --tool=callgrind --toggle-collect=churn \
        --callgrind-out-file=counts "$python" job.py "$1" 2>/dev/null
    awk '/^totals:/ { print $2 }' counts
}

for frames in 5 30; do
    echo "$frames Python frames: $((($(count $frames "$vramscope" run --no-tui --) - $(count $frames)) / 10000))" \
        "instructions an event, over one allocation and one free"
done
