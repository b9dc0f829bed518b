"""scikit-build-core, asking for NVIDIA's large wheels only when their headers are needed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from scikit_build_core import build
from scikit_build_core.build import (
    build_sdist,
    get_requires_for_build_sdist,
    prepare_metadata_for_build_editable,
    prepare_metadata_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

Settings = dict[str, str | list[str]]


def find_nvcc() -> str | None:
    """Look where third_party/cuda.cmake looks."""
    home = os.environ.get("CUDA_HOME", "")
    places = [os.environ.get("CUDACXX", ""), "nvcc", f"{home}/bin/nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, places)), None)


def header_requirements(settings: Settings | None = None) -> list[str]:
    """Return the wheels that hold the headers which this machine's CUDA toolkit lacks."""
    from_environment = os.environ.get("SHARDSTEP_CUDA", "")
    wanted = (settings or {}).get("cmake.define.SHARDSTEP_CUDA", from_environment)
    nvcc = find_nvcc()
    if nvcc is None or str(wanted).upper() == "OFF":
        return []
    plan = subprocess.run(
        [nvcc, "--dryrun", "-c", "none.cu"], capture_output=True, text=True
    ).stderr
    folders = [*re.findall(r'"-I([^"]+)"', plan), "/usr/include"]
    release = re.search(r"-D__CUDACC_VER_MAJOR__=(\d+)", plan)
    if release is None:
        return []
    major = int(release[1])
    wheels = {
        "cublasLt.h": "nvidia-cublas-cu12" if major <= 12 else f"nvidia-cublas=={major}.*",
        "nccl.h": f"nvidia-nccl-cu{max(major, 12)}",
    }
    return [
        wheel
        for header, wheel in wheels.items()
        if not any(Path(folder, header).exists() for folder in folders)
    ]


def get_requires_for_build_wheel(config_settings: Settings | None = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + header_requirements(
        config_settings
    )


def get_requires_for_build_editable(config_settings: Settings | None = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + header_requirements(
        config_settings
    )


def show_cmake_the_wheels() -> None:
    """pip installs the wheels asked for above in a folder where scikit-build-core does not look."""
    folders = [folder for folder in sys.path if Path(folder, "nvidia").is_dir()]
    given = os.environ.get("CMAKE_PREFIX_PATH")
    os.environ["CMAKE_PREFIX_PATH"] = os.pathsep.join(filter(None, [given, *folders]))


def build_wheel(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    show_cmake_the_wheels()
    return build.build_wheel(wheel_directory, config_settings, metadata_directory)


def build_editable(
    wheel_directory: str,
    config_settings: Settings | None = None,
    metadata_directory: str | None = None,
) -> str:
    show_cmake_the_wheels()
    return build.build_editable(wheel_directory, config_settings, metadata_directory)


if __name__ == "__main__":
    for requirement in header_requirements():
        print(requirement)
