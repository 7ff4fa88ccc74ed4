#!/usr/bin/env bash
# Builds a release's wheels for x86-64 and aarch64 into target/wheels, and checks every way of installing.
# It publishes nothing, and needs x86-64 Debian.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/tools/installers.sh

version=$(cargo pkgid | sed 's/.*[#@]//')
if ! grep -qxF "## $version" assets/CHANGELOG.md; then
    echo "assets/CHANGELOG.md has no section for $version" >&2
    exit 1
fi
[ -z "$(git status --porcelain)" ] || echo "warning: the wheel will hold changes that are not committed" >&2

install_pip 'maturin>=1.8,<2' ziglang
install_conda python-3.8 python=3.8
export PATH=$tools/python/bin:$PATH

wheels=${CARGO_TARGET_DIR:-target}/wheels
maturin build --release --zig --out "$wheels"
OLD_PYTHON=$tools/python-3.8/bin/python3 tests/tools/check-packages.sh
(
    use_arm_rust
    maturin build --release --zig --target aarch64-unknown-linux-gnu --target-dir "$tools/arm-target" --out "$wheels"
    tests/tools/arm.sh wheel "$wheels/vramscope-$version"-*aarch64.whl
)
sha256sum "$wheels/vramscope-$version"-*.whl
