#!/usr/bin/env bash
# Runs the given build of the C++ tests, which launch every kernel, under compute-sanitizer's
# memcheck, racecheck and initcheck, or under the tools that follow it.
set -euo pipefail
tests=$1
shift
for tool in ${@:-memcheck racecheck initcheck}; do
  ours=(--kernel-name kernel_substring=shardstep)
  # initcheck must see every kernel that writes.
  [[ $tool == initcheck ]] && ours=()
  # cuBLASLt's own Hopper kernels crash under racecheck, so ours take all its products.
  SHARDSTEP_PRODUCTS=hopper SHARDSTEP_REQUIRE_GPU=1 \
    compute-sanitizer --tool "$tool" --error-exitcode 1 "${ours[@]}" \
    "$tests" --gtest_brief=1 --gtest_filter='*/cuda-*OffsetsPass2To31*:*CublasGivesTheSame*'
done
