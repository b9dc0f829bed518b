"""The check of the architecture, on a copy of the source with one fault."""

import runpy
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
faults = runpy.run_path(ROOT / "tools" / "layers.py")["faults"]


def test_the_source_keeps_to_its_layers():
    assert not list(faults(ROOT))


@pytest.mark.parametrize(
    ("file", "line", "fault"),
    [
        ("cpp/src/comm/link.hpp", '#include "guard/guard.hpp"', "may not include guard/guard.hpp"),
        ("cpp/src/base/text.cpp", '#include "../comm/link.hpp"', "may not include ../comm"),
        ("cpp/src/optimizer/engine.cpp", '#include "rules/adamw.hpp"', "may not include rules/"),
        ("cuda/step/guard.cu", '#include "optimizer/engine.hpp"', "may not include optimizer/"),
        ("cpp/include/shardstep/muon.hpp", "#include <cuda_runtime.h>", "may not include cuda_"),
        ("cpp/src/stray.cpp", "", "no layer is known"),
        ("cuda/step/stray.h", "", "no layer is known"),
        ("python/shardstep/new/stray.py", "", "no layer is known"),
        ("python/shardstep/_shard.py", "import torch.nn", "may not import torch.nn"),
        ("python/shardstep/_cli.py", "from .torch._compat import local", "may not import python/"),
        ("python/shardstep/torch/_dtensor.py", "torch._C._foo()", "belongs in _compat.py"),
        ("python/shardstep/_core_view.py", "from . import _optimizer", "import each other"),
    ],
)
def test_a_fault_is_named(tmp_path, file, line, fault):
    for top in "cpp", "cuda", "python":
        shutil.copytree(ROOT / top, tmp_path / top)
    (tmp_path / file).parent.mkdir(exist_ok=True)
    with (tmp_path / file).open("a") as source:
        print(line, file=source)
    assert any(file in found and fault in found for found in faults(tmp_path))
