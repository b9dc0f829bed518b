"""The build backend, on a project that only looks for the headers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PYPROJECT = """
[project]
name = "headers"
version = "0"

[tool.scikit-build]
search.site-packages = false
"""
CMAKE = f"""
cmake_minimum_required(VERSION 3.15)
project(headers NONE)
list(APPEND CMAKE_MODULE_PATH "{ROOT}/third_party")
include(cublas)
include(nccl)
file(WRITE ${{PROJECT_SOURCE_DIR}}/found "${{CUBLAS_INCLUDE_DIR}};${{NCCL_INCLUDE_DIR}}")
"""


def lay_out(site, package, header):
    folder = site / "nvidia" / package / "include"
    folder.mkdir(parents=True)
    (folder / header).touch()
    return str(folder)


@pytest.mark.parametrize("hook", ["build_wheel", "build_editable"])
def test_cmake_finds_the_header_wheels_after_the_users_own(tmp_path, hook):
    (tmp_path / "pyproject.toml").write_text(PYPROJECT)
    (tmp_path / "CMakeLists.txt").write_text(CMAKE)
    fetched, own = tmp_path / "fetched", tmp_path / "own"
    lay_out(fetched, "nccl", "nccl.h")
    expected = [lay_out(fetched, "cublas", "cublasLt.h"), lay_out(own, "nccl", "nccl.h")]
    # As under pip's build isolation: what the backend asked for is on Python's path alone.
    path = [str(ROOT / "tools"), str(fetched), *sys.path]
    subprocess.run(
        [sys.executable, "-c", f"import build_backend; build_backend.{hook}('dist')"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(path), "CMAKE_PREFIX_PATH": str(own)},
        check=True,
    )
    assert (tmp_path / "found").read_text().split(";") == expected
