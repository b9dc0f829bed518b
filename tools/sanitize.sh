#!/usr/bin/env bash
# Builds the C++ tests for the CPU with the given -fsanitize= list, and runs them.
set -euo pipefail
folder=build/sanitize-${1%%,*}
# A sanitizer makes the calls to dlopen, so the path to OpenBLAS must be an old-style RPATH.
cmake -S . -B "$folder" -G Ninja --log-level=WARNING -DSHARDSTEP_CUDA=OFF -DSHARDSTEP_TESTS=ON \
  -DPython_EXECUTABLE="$(command -v python)" -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_EXE_LINKER_FLAGS=-Wl,--disable-new-dtags \
  -DCMAKE_CXX_FLAGS="-O1 -g1 -fsanitize=$1 -fno-sanitize-recover=all -Wno-maybe-uninitialized"
cmake --build "$folder" -- --quiet
# Older sanitizers cannot place their memory when addresses are as random as newer kernels make them.
fixed=(setarch -R)
"${fixed[@]}" true 2>/dev/null || fixed=()
SHARDSTEP_NUM_THREADS=4 "${fixed[@]}" "$folder/tests/cpp/shardstep_tests" --gtest_brief=1 --gtest_filter='-*/cuda'
