#!/usr/bin/env bash
# Runs the given build of the C++ tests, which launch every kernel, under compute-sanitizer's
# memcheck, racecheck and initcheck, or under the tools that follow it.
set -euo pipefail
tests=$1
shift
# Small products, too, go to our kernel.
export SHARDSTEP_PRODUCTS=hopper SHARDSTEP_REQUIRE_GPU=1
for tool in ${@:-memcheck racecheck initcheck}; do
  # The tests that are left out would take minutes, and launch no kernel of ours that others do not.
  filter='*/cuda-*OffsetsPass2To31*:*Cublas*:FaultsTest.*'
  options=(--tool "$tool" --error-exitcode 1 --force-blocking-launches)
  if [[ $tool == racecheck ]]; then
    # It watches only shared memory, which offloading's own kernel does not use.
    filter+=':Offloading.*'
    # cuBLASLt's Hopper kernels crash under it.
    options+=(--kernel-name kns=shardstep)
  fi
  compute-sanitizer "${options[@]}" "$tests" --gtest_filter="$filter"
done
