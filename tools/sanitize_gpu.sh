#!/usr/bin/env bash
# Runs the given build of the C++ tests, which launch every kernel, under compute-sanitizer's
# memcheck, racecheck and initcheck, or under the tools that follow it.
set -euo pipefail
tests=$1
shift
# cuBLASLt's own Hopper kernels crash under racecheck, so ours take all its products.
export SHARDSTEP_PRODUCTS=hopper SHARDSTEP_REQUIRE_GPU=1
for tool in ${@:-memcheck racecheck initcheck}; do
  # The tests that are left out would take minutes, and launch no kernel of ours that others do not.
  filter='*/cuda-*OffsetsPass2To31*:*Cublas*:FaultsTest.*'
  # The plain head needs cuBLASLt's. Offloading is slow, and its kernel uses no shared memory.
  [[ $tool != racecheck ]] || filter+=':PlainHeadTest.*:Offloading.*'
  # initcheck reports the plain head's sums as unwritten, though cuBLASLt is told to overwrite them.
  compute-sanitizer --tool "$tool" --error-exitcode 1 --force-blocking-launches \
    "$tests" --gtest_filter="$filter"
done
