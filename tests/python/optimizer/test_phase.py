"""NVTX ranges, as a profiler receives them."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

import shardstep as ss
from support import run_python

PROFILER = r"""
#include <stdio.h>
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

static int depth;
static int push(const char* name) { printf("%*s%s\n", 2 * depth, "", name); return depth++; }
static int pop(void) { return --depth; }

int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t tables) {
  const NvtxExportTableCallbacks* callbacks = tables(NVTX_ETID_CALLBACKS);
  NvtxFunctionTable core;
  unsigned size;
  callbacks->GetModuleFunctionTable(NVTX_CB_MODULE_CORE, &core, &size);
  *core[NVTX_CBID_CORE_RangePushA] = (NvtxFunctionPointer)push;
  *core[NVTX_CBID_CORE_RangePop] = (NvtxFunctionPointer)pop;
  return 1;
}
"""
STEP = """
import sys, shardstep as ss
make = lambda: ss.zeros((8, 8), device=sys.argv[1])
opt = ss.Optimizer([ss.Group({"w": make()}, ss.Muon())])
opt.accumulate({"w": make()})
opt.step()
"""
RANGES = """\
shardstep: accumulate
shardstep: step
  shardstep: measure
  shardstep: guard
  shardstep: AdamW
  shardstep: Muon
    shardstep: Newton-Schulz
"""


@pytest.mark.skipif(not ss.build_info()["cuda"], reason="NVTX comes with the CUDA back end")
def test_ranges_name_the_phases(device, tmp_path):
    (tmp_path / "profiler.c").write_text(PROFILER)
    nvcc = shutil.which("nvcc") or Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin/nvcc")
    flags = "-shared", "-Xcompiler=-fPIC", "-cudart=none"
    subprocess.run([nvcc, *flags, "profiler.c", "-o", "profiler.so"], cwd=tmp_path, check=True)
    env = {**os.environ, "NVTX_INJECTION64_PATH": str(tmp_path / "profiler.so")}
    printed = run_python("-c", STEP, device, env=env).stdout.splitlines(keepends=True)
    assert "".join(line for line in printed if "shardstep" in line) == RANGES
