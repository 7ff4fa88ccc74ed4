#!/bin/bash
# Installs vramscope in each way that the manual gives, and traces a job with each binary from another folder.
#
#   tests/tools/check-packages.sh [wheel] [path] [git] [crate]      (default: all four)
#
# `wheel` needs `pip install maturin ziglang` and binutils, and leaves the wheel in target/wheels.
# `git` installs the last commit, not the working tree.
set -euo pipefail
cd "$(dirname "$0")/../.."
project=$PWD
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$project/target}
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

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

[ $# -gt 0 ] || set -- wheel path git crate
for way in "$@"; do
    case $way in
    wheel)
        maturin build --quiet --release --zig --out "$scratch/dist"
        python3 -m venv "$scratch/wheel"
        "$scratch/wheel/bin/pip" install --quiet --no-index "$scratch"/dist/*.whl
        mkdir -p "$CARGO_TARGET_DIR/wheels"
        cp "$scratch"/dist/*.whl "$CARGO_TARGET_DIR/wheels"
        ;;
    path) install_as path --path . ;;
    git) install_as git --git "file://$project" --rev "$(git rev-parse HEAD)" ;;
    crate)
        cargo package --quiet --locked --allow-dirty --no-verify
        version=$(cargo pkgid | sed 's/.*[#@]//')
        tar -xmf "$CARGO_TARGET_DIR/package/vramscope-$version.crate" -C "$scratch"
        install_as crate --path "$scratch/vramscope-$version"
        ;;
    *) fail "there is no way called $way; give wheel, path, git or crate" ;;
    esac
    traces "$way"
    if [ "$way" = wheel ]; then
        links_against_old_glibc binary "$scratch/wheel/bin/vramscope"
        links_against_old_glibc tracer "$scratch/wheel/tracer.so"
    fi
done
