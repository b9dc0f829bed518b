"""Finds the libraries that the core opens at run time among this Python's packages."""

from importlib.util import find_spec
from pathlib import Path


def find(name: str, cuda_major: int) -> str:
    """Return a path to open, or "" to leave the search to the dynamic loader."""
    if name == "openblas":
        return _openblas()
    # pathfinder would settle for another version's cuBLAS, such as the one that torch has loaded.
    return (name == "cublasLt" and _in_wheels(f"libcublasLt.so.{cuda_major}")) or _nvidia(name)


def _in_wheels(file: str) -> str:
    spec = find_spec("nvidia")
    folders = (spec.submodule_search_locations if spec else None) or ()
    return next((str(path) for each in folders for path in Path(each).glob(f"*/lib/{file}")), "")


def _openblas() -> str:
    # Importing the package would load its library for the whole process to link against.
    spec = find_spec("scipy_openblas32")
    if spec is None or spec.origin is None:
        return ""
    return str(Path(spec.origin).parent / "lib" / "libscipy_openblas.so")


def _nvidia(name: str) -> str:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        return str(load_nvidia_dynamic_lib(name).abs_path or "")
    except (ImportError, OSError, RuntimeError, ValueError):
        return ""
