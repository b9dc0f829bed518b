#!/usr/bin/env bash
# Runs the given build of the C++ tests, which launch every kernel, under compute-sanitizer's
# memcheck, racecheck and initcheck, or under the tools that follow it.
set -euo pipefail
tests=$1
shift
for tool in ${@:-memcheck racecheck initcheck}; do
  # cuBLASLt's own Hopper kernels crash under racecheck, so ours take all its products.
  products=hopper kernels=(--kernel-name kernel_substring=shardstep)
  # initcheck must see every write, and misses the tensor copies with which our products store.
  [[ $tool == initcheck ]] && products=cublas kernels=()
  # The tests that are left out would take minutes, and launch no kernel of ours that others do not.
  SHARDSTEP_PRODUCTS=$products SHARDSTEP_REQUIRE_GPU=1 \
    compute-sanitizer --tool "$tool" --error-exitcode 1 "${kernels[@]}" "$tests" --gtest_brief=1 \
    --gtest_filter='*/cuda-*OffsetsPass2To31*:*CublasGivesTheSame*:FaultsTest.*'
done
