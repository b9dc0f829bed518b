#!/usr/bin/env bash
# Runs the given build of the C++ tests, which launch every kernel, under compute-sanitizer's
# memcheck, racecheck and initcheck, or under the tools that follow it.
set -euo pipefail
tests=$1
shift
# cuBLASLt's Hopper kernels crash under racecheck, and initcheck misses what they write. So ours
# take all its products.
export SHARDSTEP_PRODUCTS=hopper SHARDSTEP_REQUIRE_GPU=1
for tool in ${@:-memcheck racecheck initcheck}; do
  # The tests that are left out need cuBLASLt or take minutes, and launch no kernel of their own.
  filter='*/cuda-*OffsetsPass2To31*:*Cublas*:FaultsTest.*'
  # Offloading takes minutes under racecheck, and its kernel uses no shared memory.
  [[ $tool != racecheck ]] || filter+=':Offloading.*'
  compute-sanitizer --tool "$tool" --error-exitcode 1 --force-blocking-launches \
    "$tests" --gtest_filter="$filter"
done
