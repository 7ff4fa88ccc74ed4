#!/usr/bin/env bash
# Builds for aarch64, and runs tests on a real Arm kernel under qemu. Needs x86-64 Debian 12 and root, but no KVM.
#
#     arm.sh build                  only builds the program
#     arm.sh test                   runs every suite that depends on the processor, two at a time
#     arm.sh test SUITE [WORD...]   runs one, and passes the words to it
#     arm.sh wheel FILE             unpacks a wheel there, and has its package measure and inspect
#
# The processor has SVE, and the libraries and the tests' programs use pointer authentication and BTI.
# ARM_KERNEL names another kernel, such as one with larger pages.
set -euo pipefail
cd "$(dirname "$0")/../.."
source tests/tools/installers.sh

target=aarch64-unknown-linux-gnu
built=$tools/arm-target
use_arm_rust
export CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER=aarch64-linux-gnu-gcc
options=(--locked --target "$target" --target-dir "$built")

# Cargo goes by files' times, and would accept what another clone had built in the same folder.
mkdir -p "$built"
exec 9>"$built.lock" && flock 9
if [ "$(cat "$built/clone" 2>/dev/null)" != "$PWD" ] || [ "${CI:-}" = true ]; then
    for profile in dev checked; do cargo clean --quiet --package vramscope --profile $profile "${options[@]}"; done
    echo "$PWD" >"$built/clone"
fi

case ${1:-} in
build) exec cargo build "${options[@]}" ;;
test) suites=("${@:2:1}") words=("${@:3}") ;;
wheel) suites=(wheel) wheel=$(realpath "$2") ;;
*) echo "usage: $0 build | test [SUITE [WORD...]] | wheel FILE" >&2 && exit 2 ;;
esac
[ ${#suites[@]} -gt 0 ] || suites=(traced attach package park probe)

install_debian qemu-system-arm cpio mmdebstrap debian-installer-12-netboot-arm64
kernel=${ARM_KERNEL:-$(dpkg -L debian-installer-12-netboot-arm64 | grep 'text/.*/linux$')}
CONDA_SUBDIR=linux-aarch64 CONDA_OVERRIDE_GLIBC=2.36 install_conda arm-python-3.14t python-freethreading=3.14
install_conda arm-glibc-2.17 sysroot_linux-aarch64=2.17
if [ ! -e "$tools/arm-root.cpio" ]; then
    root=$(mktemp -d)
    mmdebstrap --quiet --arch=arm64 --variant=extract trixie "$root" --include="busybox dash bash coreutils procps \
        util-linux mount grep sed findutils python3 python3-pytest-xdist python3-ipython gcc g++ libc6-dev libc-bin binutils musl-tools \
        libjemalloc2 libtcmalloc-minimal4t64"
    chmod 755 "$root"
    ln -s busybox "$root/bin/awk"
    install_conda python-3.13 python=3.13
    "$tools/python-3.13/bin/python3" -m compileall -qq -s "$root" -p / "$root"/usr/lib/python3* || true
    printf '#!/bin/sh\nexec gcc -mbranch-protection=standard "$@"\n' >"$root/bin/cc" && chmod +x "$root/bin/cc"
    printf 'root:x:0:0::/root:/bin/sh\nnobody:x:65534:65534::/:/bin/sh\n' >"$root/etc/passwd"
    mkdir -p "$root$tools" && cp -a "$tools/arm-python-3.14t" "$tools/arm-glibc-2.17" "$root$tools"
    (cd "$root" && find . | cpio --quiet -o -H newc) >"$tools/arm-root.part" && mv "$tools"/arm-root.{part,cpio}
    rm -rf "$root"
fi

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
[ -n "${wheel:-}" ] || cargo test --no-run --profile checked "${options[@]}" "${suites[@]/#/--test=}" 2>&1 | tee "$scratch/build" >&2

# The tests, the program and the sources have the same paths in the machine as here. It has no rustc, for the one test
# of what does not compile.
pack() {
    local suite=$1 root=$scratch/$1
    mkdir -p "$root$built/$target/tmp" "$root$PWD"
    if [ "$suite" = wheel ]; then
        python3 -m zipfile -e "$wheel" "$root/wheel" && chmod +x "$root"/wheel/*.data/scripts/vramscope
        local job='import vramscope\nwith vramscope.measure() as m: kept = b"x" * 10**8\nassert m.host.needed > 9e7, m\n'
        printf "$job"'assert "kept" in str(vramscope.inspect().host_references)\nprint("test result: ok")' >"$root/job.py"
        local command='PATH=$PATH:$(echo /wheel/*.data/scripts) PYTHONPATH=/wheel python3 /job.py'
    else
        local program=$(sed -n "s|.*Executable tests/$suite/.*(\(.*\))|\1|p" "$scratch/build")
        local command="$program --color never --skip does_not_compile ${words[*]@Q}"
        git ls-files -co --exclude-standard | sed "s|^|$PWD/|" |
            xargs cp --parents -t "$root" "$program" "$built/$target/checked/vramscope"
    fi
    cat >"$root/init" <<END
#!/bin/sh
export PATH=/usr/bin:/usr/sbin HOME=/root CI=true LANG=C.UTF-8
export TEST_FREE_THREADED_PYTHON=$tools/arm-python-3.14t/bin/python3
export TEST_OLD_SYSROOT=$tools/arm-glibc-2.17/aarch64-conda-linux-gnu/sysroot
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t cgroup2 cgroup /sys/fs/cgroup; mount -t devtmpfs dev /dev
mkdir /dev/pts /dev/shm; mount -t devpts pts /dev/pts; mount -t tmpfs shm /dev/shm; chmod 1777 /tmp
ln -s /proc/self/fd /dev/fd; ln -s fd/0 /dev/stdin; ln -s fd/1 /dev/stdout; ln -s fd/2 /dev/stderr
echo +memory >/sys/fs/cgroup/cgroup.subtree_control
busybox ip link set lo up; busybox hostname arm; ldconfig
cd $PWD && $command </dev/null 2>&1 | cat
busybox poweroff -f
END
    chmod 755 "$root" "$root/init"
    (cd "$root" && find . | cpio --quiet -o -H newc) | cat "$tools/arm-root.cpio" - >"$root.cpio"
}

# With -icount the machine's clock counts instructions, one a nanosecond, so its timeouts ignore how slow emulation is.
boot() {
    timeout 2h qemu-system-aarch64 -M virt -cpu max,pauth-impdef=on -icount shift=0,sleep=off -m 8G -nic none -nographic \
        -no-reboot -kernel "$kernel" -initrd "$scratch/$1.cpio" -append 'console=ttyAMA0 quiet panic=-1' </dev/null |
        tee "$scratch/$1.log" | sed -u "s/^/$1: /"
}

for suite in "${suites[@]}"; do pack "$suite"; done
flock --unlock 9
for suite in "${suites[@]}"; do
    [ "$(jobs -r | wc -l)" -lt 2 ] || wait -n || true
    boot "$suite" &
done
wait
for suite in "${suites[@]}"; do
    grep -aH 'test result: ok' "$scratch/$suite.log" | sed 's|.*/||' || { echo "$suite: FAILED" && exit 1; }
done
if grep -ah 'skipped [^ ]*: ' "$scratch"/*.log; then exit 1; fi
