#!/bin/bash
# Installs vramscope in each way that the manual gives, and traces a job with each binary from another folder.
#
#   tests/tools/check-packages.sh [wheel] [pip] [pip-git] [path] [git] [crate]      (default: all)
#
# `wheel` needs `pip install maturin ziglang` and binutils, and leaves the wheel in target/wheels.
# `git` and `pip-git` install the last commit, not the working tree.
# OLD_PYTHON names a Python 3.7 or 3.8, in which the wheel must install and leave pytest working.
set -euo pipefail
cd "$(dirname "$0")/../.."
project=$PWD
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$project/target}
scratch=$(mktemp -d)
# Some ways build a temporary copy of the project here. Cargo would later take that build for the project's own, and look for
# the manual in a folder that is gone.
trap 'rm -rf "$scratch"; cargo clean --quiet --package vramscope' EXIT

fail() {
    echo "FAIL $*" >&2
    exit 1
}

# The job finds the tracer's export, drops a mark with it, and keeps a copy of the tracer that it was given.
job='
import ctypes, shutil, sys
ctypes.CDLL(None).vramscope_mark(b"packaged")
address = ctypes.cast(ctypes.CDLL(None).vramscope_mark, ctypes.c_void_p).value
for line in open("/proc/self/maps"):
    low, high = (int(end, 16) for end in line.split()[0].split("-"))
    if low <= address < high:
        shutil.copyfile(line.split(None, 5)[5].strip(), sys.argv[1])
'
marked='
import json, sys
marks = json.load(sys.stdin)["marks"]
assert [(mark["name"], mark["processes"][0]["traced"]) for mark in marks] == [("packaged", True)], marks
'

traces() (
    way=$1 binary=$scratch/$1/bin/vramscope
    export XDG_STATE_HOME=$scratch/$way/state XDG_CACHE_HOME=$scratch/$way/cache
    cd /
    "$binary" run --no-tui -- python3 -c "$job" "$scratch/$way/tracer.so" 2>"$scratch/said" ||
        fail "$way: the job did not run: $(cat "$scratch/said")"
    "$binary" report --json | python3 -c "$marked" || fail "$way: the job was not traced"
    "$binary" help install | grep -q maturin || fail "$way: the manual is missing"
    echo "ok   $way: traces a job"
)

measures='
import importlib.metadata, pathlib, vramscope
with vramscope.measure() as m:
    b"x" * 100_000_000
assert 90_000_000 < m.host.needed < 110_000_000, m
assert pathlib.Path(vramscope.__file__).with_name("py.typed").exists()
assert "pytest11" in [entry.group for entry in importlib.metadata.distribution("vramscope").entry_points]
'

# The environment is not on PATH, so the package has to find its own binary.
imports() (
    export XDG_STATE_HOME=$scratch/$1/state XDG_CACHE_HOME=$scratch/$1/cache
    cd /
    "$scratch/$1/bin/python" -I -c "$measures" || fail "$1: the package does not measure"
    echo "ok   $1: the package measures"
)

# The probe finds the driver through a library that src/build.rs links, so each linker must get that library right.
probes_past_the_toolkits_stub() (
    machine=$scratch/$1/machine uuid=GPU-00000000-0000-0000-0000-000000000000
    mkdir -p "$machine"/{lib,gpu,usage/0}
    for library in nvml.c:libnvidia-ml.so.1 cuda_driver.c:libcuda.so.1 cuda_stub.c:libcuda.so; do
        cc -shared -fPIC -Wl,-soname,"${library#*:}" -o "$machine/lib/${library#*:}" "tests/doubles/${library%:*}"
    done
    printf 'version 580.178.04\n' >"$machine/driver"
    printf 'name Stand-in GPU\nuuid %s\ntotal %d\n' $uuid $((80 << 30)) >"$machine/gpu/0"
    export HOME=$machine XDG_STATE_HOME=$machine XDG_CACHE_HOME=$machine XDG_DATA_HOME=$machine
    LD_LIBRARY_PATH=$machine/lib STANDIN_DIR=$machine STANDIN_CUDA_DEVICES=0=$uuid \
        "$scratch/$1/bin/vramscope" probe --context-only --rounds 1 >"$scratch/said" 2>&1 &&
        grep -q '400 MiB' "$scratch/said" || fail "$1: the probe did not measure a context: $(cat "$scratch/said")"
    echo "ok   $1: probes past the toolkit's stub"
)

installs_on_an_old_python() (
    "$OLD_PYTHON" -m venv "$scratch/old"
    cd "$scratch/old"
    bin/pip install --quiet --disable-pip-version-check pytest "$scratch"/dist/*.whl
    echo 'def test_nothing(): pass' >test_nothing.py
    bin/vramscope --version >/dev/null && bin/pytest -q test_nothing.py >/dev/null || fail "wheel: it breaks on $OLD_PYTHON"
    { bin/python -c 'import vramscope; vramscope.measure' || true; } 2>&1 | grep -q 'needs Python 3.9' ||
        fail "wheel: the package does not say which Python it needs"
    echo "ok   wheel: installs on $(bin/python -V)"
)

pip_install_as() {
    python3 -m venv "$scratch/$1"
    MATURIN_PEP517_ARGS="--profile dev" "$scratch/$1/bin/pip" install --quiet --disable-pip-version-check "$2"
}

links_against_old_glibc() {
    newest=$(objdump -T "$2" | grep -o 'GLIBC_[0-9.]*' | sort -uV | tail -1)
    [ "$(printf '%s\n' "$newest" GLIBC_2.17 | sort -V | tail -1)" = GLIBC_2.17 ] || fail "wheel: the $1 needs $newest"
    # A function that the old glibc lacks links with no version at all, and fails only when it is loaded.
    if nm -D -u "$2" | grep ' U ' | grep -v @GLIBC; then fail "wheel: the $1 needs symbols that 2.17 lacks"; fi
    if objdump -p "$2" | grep -q 'NEEDED.*libgcc_s'; then fail "wheel: the $1 needs libgcc_s"; fi
    echo "ok   wheel: the $1 needs nothing newer than $newest"
}

install_as() {
    way=$1
    shift
    cargo install --quiet --debug --locked --root "$scratch/$way" "$@"
    [ "$(ls "$scratch/$way/bin")" = vramscope ] || fail "$way: installs more than one file"
}

[ $# -gt 0 ] || set -- wheel pip pip-git path git crate
for way in "$@"; do
    case $way in
    wheel)
        maturin build --quiet --release --zig --out "$scratch/dist"
        python3 -m venv "$scratch/wheel"
        "$scratch/wheel/bin/pip" install --quiet --no-index "$scratch"/dist/*.whl
        mkdir -p "$CARGO_TARGET_DIR/wheels"
        cp "$scratch"/dist/*.whl "$CARGO_TARGET_DIR/wheels"
        ;;
    pip) pip_install_as pip . ;;
    pip-git) pip_install_as pip-git "git+file://$project@$(git rev-parse HEAD)" ;;
    path) install_as path --path . ;;
    git) install_as git --git "file://$project" --rev "$(git rev-parse HEAD)" ;;
    crate)
        cargo package --quiet --locked --allow-dirty --no-verify
        version=$(cargo pkgid | sed 's/.*[#@]//')
        tar -xmf "$CARGO_TARGET_DIR/package/vramscope-$version.crate" -C "$scratch"
        install_as crate --path "$scratch/vramscope-$version"
        ;;
    *) fail "there is no way called $way; give wheel, pip, pip-git, path, git or crate" ;;
    esac
    traces "$way"
    [ ! -e "$scratch/$way/bin/python" ] || imports "$way"
    if [ "$way" = wheel ]; then
        probes_past_the_toolkits_stub wheel
        [ -z "${OLD_PYTHON:-}" ] || installs_on_an_old_python
        links_against_old_glibc binary "$scratch/wheel/bin/vramscope"
        links_against_old_glibc tracer "$scratch/wheel/tracer.so"
    fi
done
