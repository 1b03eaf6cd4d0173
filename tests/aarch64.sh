#!/usr/bin/env bash
# Runs the op suite and a short training on an emulated aarch64 CPU: `make test-aarch64`.
# It needs Linux, qemu-aarch64 (Debian's qemu-user) and micromamba. What it downloads stays in build/aarch64.
set -euo pipefail
cd "$(dirname "$0")/.."
folder=$PWD/build/aarch64
version=3.12

for program in qemu-aarch64 micromamba; do
    if ! command -v "$program" >/dev/null; then
        echo "$program is not on the PATH: see 'Without a board' in docs/jetson.md" >&2
        exit 1
    fi
done

if [ pyproject.toml -nt "$folder/installed" ]; then
    rm -rf "$folder"
    # The sysroot has the C library and the dynamic loader, which an x86 system lacks for Arm.
    micromamba create --quiet --yes --prefix "$folder" --platform linux-aarch64 \
        --override-channels --channel conda-forge "python=$version" sysroot_linux-aarch64=2.28
    # The host's pip unpacks the wheels, since it is much faster than an emulated one.
    # Hypothesis parses every module that is not in a folder named site-packages, which is slow here.
    "${PYTHON:-python3}" -m pip install --quiet --no-compile --only-binary :all: --python-version "$version" \
        --platform=manylinux_2_{28,27,17}_aarch64 --platform=manylinux2014_aarch64 \
        --target "$folder/site-packages" . pytest hypothesis
    touch "$folder/installed"
fi

# The Cortex-A76 has the instruction set of an Orin's Cortex-A78AE. Numba must be told which CPU it is on,
# because under qemu-user /proc/cpuinfo may describe the host.
export NUMBA_CPU_NAME=cortex-a76
export NUMBA_CPU_FEATURES=+neon,+fp-armv8,+lse
export NUMBA_CACHE_DIR=$folder/cache
export PYTHONPATH=$PWD:$folder/site-packages

# The host cannot execute an Arm program, and importing MuJoCo starts a second Python. So this launcher
# passes its own name (-0), which becomes sys.executable.
arm_python=$folder/bin/emulated-python
cat >"$arm_python" <<'END'
#!/bin/sh
bin=$(dirname "$0")
exec qemu-aarch64 -cpu cortex-a76 -L "$bin/../aarch64-conda-linux-gnu/sysroot" -0 "$0" "$bin/python" "$@"
END
chmod +x "$arm_python"

"$arm_python" -m pytest -q tests/backends/test_ops.py -k cpu

rm -rf "$folder/run"
"$arm_python" -m minitensor train FetchReach-v4 --out "$folder/run"
"$arm_python" -m minitensor eval "$folder/run" --episodes 10
