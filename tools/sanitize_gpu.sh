#!/usr/bin/env bash
# Runs the given build of the C++ tests under compute-sanitizer's tools, or those that follow it.
set -euo pipefail
tests=$1
shift
for tool in ${@:-memcheck racecheck}; do
  # cuBLASLt's own Hopper kernels crash under racecheck, so ours take all its products.
  SHARDSTEP_PRODUCTS=hopper SHARDSTEP_REQUIRE_GPU=1 \
    compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name kernel_substring=shardstep \
    "$tests" --gtest_brief=1 --gtest_filter='*/cuda-*OffsetsPass2To31*:*CublasGivesTheSame*'
done
