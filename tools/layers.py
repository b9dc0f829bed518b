"""Fail unless every source file has a layer, and uses only what docs/contributing.md allows it."""

import ast
import graphlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

PUBLIC, CORE, CUDA, BINDINGS = "cpp/include/shardstep", "cpp/src", "cuda", "python/bindings"
PACKAGE, ADAPTER = "python/shardstep", "python/shardstep/torch"


def core(names: str) -> list[str]:
    return [PUBLIC, *(f"{CORE}/{name}" for name in names.split())]


BACK_END = core("kernels base rules/registry.hpp")
BELOW_RULES = core("kernels base comm sharding params")

# The folders, or single headers, that each folder of C++ may include besides its own files.
LAYERS = {
    PUBLIC: [],
    f"{CORE}/kernels": core(""),
    f"{CORE}/base": core("kernels"),
    f"{CORE}/comm": core("kernels base"),
    f"{CORE}/sharding": core("kernels base comm"),
    f"{CORE}/params": core("kernels base comm sharding"),
    f"{CORE}/offload": BELOW_RULES,
    f"{CORE}/guard": BELOW_RULES,
    f"{CORE}/rules": BELOW_RULES + core("offload rules/muon/rule.hpp"),
    f"{CORE}/rules/muon": BELOW_RULES + core("rules/rule.hpp"),
    f"{CORE}/optimizer": BELOW_RULES + core("offload guard rules/registry.hpp"),
    f"{CORE}/vocab": core("kernels base comm"),
    f"{CORE}/checkpoint": core("kernels base comm"),
    f"{CORE}/cpu": BACK_END,
    f"{CUDA}/runtime": BACK_END,
    **{
        f"{CUDA}/{name}": [*BACK_END, "cuda/runtime"]
        for name in ("nccl", "step", "vocab", "hopper")
    },
    f"{CUDA}/products": [*BACK_END, "cuda/runtime", "cuda/hopper"],
    BINDINGS: core("base comm/handshake.hpp params sharding rules/registry.hpp"),
}
# Who may include an outside library.
LIBRARIES = {r"cuda|cublas|cub/|nccl|nvtx": CUDA, r"pybind11|Python|dlpack": BINDINGS}
PACKAGES = [PACKAGE, f"{PACKAGE}/_state", f"{PACKAGE}/_checkpoint", ADAPTER]
PACKAGES += [f"{PACKAGE}/_checkpoint/{name}" for name in ("format", "files", "saving", "tools")]
PACKAGES += [f"{ADAPTER}/{name}" for name in ("_optim", "_routing", "_vocab")]
NOT_CODE = "CMakeLists.txt", "shardstepConfig.cmake.in", "py.typed"


def include_faults(root: Path, file: Path) -> Iterator[str]:
    folder = str(file.parent)
    for opening, name in re.findall(
        r'^\s*#include ([<"])([^>"]+)', (root / file).read_text(), re.M
    ):
        if opening == "<":
            owners = [owner for pattern, owner in LIBRARIES.items() if re.match(pattern, name)]
            allowed = all(file.is_relative_to(owner) for owner in owners)
        else:
            places = (Path(top, name) for top in (folder, "cpp/include", CORE, CUDA))
            header = next((place for place in places if (root / place).exists()), Path(name))
            allowed = not {str(header), str(header.parent)}.isdisjoint([folder, *LAYERS[folder]])
        if not allowed:
            yield f"{file}: {folder} may not include {name}"


def imports_of(root: Path, file: Path) -> Iterator[Path | str]:
    """Yield our own modules as files, and the others by name."""
    for node in ast.walk(ast.parse((root / file).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield str(node.module)
        elif isinstance(node, ast.ImportFrom):
            base = file.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for path in base, *(base / alias.name for alias in node.names):
                if (root / path).with_suffix(".py").exists():
                    yield path.with_suffix(".py")


def import_faults(root: Path, file: Path) -> Iterator[str]:
    in_adapter = file.is_relative_to(ADAPTER)
    for used in imports_of(root, file):
        top = "" if isinstance(used, Path) else used.split(".")[0]
        needs_torch = top == "torch" or Path(used).is_relative_to(ADAPTER)
        if top in ("cupy", "shardstep") or (needs_torch and not in_adapter):
            yield f"{file}: {file.parent} may not import {used}"
    private = re.search(r"(?<!shardstep\.)\btorch(\.\w+)*\._[A-Za-z]\w*", (root / file).read_text())
    if private and file != Path(ADAPTER, "_compat.py"):
        yield f"{file}: {private[0]} is private to torch, and belongs in _compat.py"


def faults(root: Path) -> Iterator[str]:
    modules: dict[Path, list[Path | str]] = {}
    for path in sorted(
        path for top in ("cpp", "cuda", "python") for path in root.glob(f"{top}/**/*")
    ):
        file = path.relative_to(root)
        if path.is_dir() or file.name in NOT_CODE or "__pycache__" in file.parts:
            continue
        if str(file.parent) in LAYERS and file.suffix in (".hpp", ".cpp", ".cuh", ".cu"):
            yield from include_faults(root, file)
        elif str(file.parent) in PACKAGES and file.suffix in (".py", ".pyi"):
            yield from import_faults(root, file)
            modules[file] = list(imports_of(root, file))
        else:
            yield f"{file}: no layer is known for it; add its folder to tools/layers.py"
    try:
        graphlib.TopologicalSorter[Path | str](dict(modules.items())).prepare()
    except graphlib.CycleError as error:
        yield "these import each other: " + ", ".join(map(str, error.args[1][1:]))


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).parents[1])) or None)
