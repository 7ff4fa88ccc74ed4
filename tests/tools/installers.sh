# Sourced by the scripts that install tools. The tools are kept outside the clone, so that every clone shares them.
# shellcheck shell=bash
# The folder's name avoids "vramscope", which tests look for in the output and memory maps of jobs that run from it.
tools=${CI_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/vrs-ci}

# install_conda FOLDER PACKAGE...: makes a conda-forge environment in $tools/FOLDER, unless it is there already.
install_conda() {
    local folder=$tools/$1
    shift
    [ "$(cat "$folder/installed" 2>/dev/null)" != "$*" ] || return 0
    if ! command -v micromamba >/dev/null; then
        echo "installing $* needs micromamba on PATH" >&2
        return 1
    fi
    # An installation that was interrupted has no `installed` file, and is started again.
    rm -rf "$folder"
    micromamba create --quiet --yes --prefix "$folder" --channel conda-forge "$@" >/dev/null
    echo "$*" >"$folder/installed"
}

# install_pip PACKAGE...: installs into the virtual environment $tools/python.
install_pip() {
    [ -x "$tools/python/bin/pip" ] || python3 -m venv "$tools/python"
    "$tools/python/bin/pip" install --quiet --disable-pip-version-check "$@"
}

# install_debian PACKAGE...: installs those that are missing.
install_debian() {
    local package missing=() root=()
    for package in "$@"; do dpkg -s "$package" >/dev/null 2>&1 || missing+=("$package"); done
    [ ${#missing[@]} -gt 0 ] || return 0
    [ "$(id -u)" = 0 ] || root=(sudo)
    "${root[@]}" apt-get update -qq
    "${root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# use_arm_rust: installs a Rust that builds for aarch64 too, and has Cargo use it.
use_arm_rust() {
    local rust=$tools/rust-aarch64 target=aarch64-unknown-linux-gnu
    local library=$rust/lib/rustlib/$target/lib
    install_debian gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    install_conda rust-aarch64 rust=1.95.0 rust-src=1.95.0
    export PATH=$rust/bin:$PATH
    [ ! -d "$library" ] || return 0
    # conda-forge lacks this version's standard library for aarch64. It goes into the sysroot, for `src/build.rs`.
    (
        cd "$(mktemp -d)" && trap 'rm -rf "$PWD"' EXIT
        cargo init --quiet --lib --name empty
        RUSTC_BOOTSTRAP=1 RUSTFLAGS="-Zforce-unstable-if-unmarked -Cembed-bitcode=yes" \
            cargo build --quiet --release --target $target --target-dir target -Zbuild-std=std,panic_unwind,panic_abort,test
        rm target/$target/release/deps/libempty-*
        mkdir -p "$library" && cp target/$target/release/deps/*.rlib "$library"
    )
}
