"""Fail if an include or an import points up the layout in docs/architecture.md."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
CUDA = r"<(cuda|cublas|cub/|nccl|nvtx)"
PYTHON = r"<(pybind11|Python|dlpack)"
CPU = r'"cpu/'

# What the files under each folder may not name. The first folder that fits counts.
INCLUDES = {
    "cpp/include": [CUDA, PYTHON, r'"(?!shardstep/)'],
    "cpp/src/kernels": [PYTHON, r'"(?!shardstep/|kernels/)'],
    "cpp/src/cpu": [CUDA, PYTHON, r'"(engine|roster|muon_|zero|window|state)'],
    "cpp/src": [CUDA, PYTHON, CPU],
    "cuda": [PYTHON, CPU, r'"(engine|roster|muon_|zero|window|state)'],
    "python/bindings": [CUDA, r'"(kernels/|backend|engine)'],
}
IMPORTS = {
    "python/shardstep/torch": [r"cupy"],
    "python/shardstep": [r"\.*torch", r"shardstep\.torch", r"cupy"],
}


def offences(rules: dict[str, list[str]], suffixes: str, opening: str) -> Iterator[str]:
    seen: set[Path] = set()
    for folder, banned in rules.items():
        pattern = re.compile(rf"\s*{opening}\s+({'|'.join(banned)})")
        for path in sorted(set((ROOT / folder).rglob("*")) - seen):
            seen.add(path)
            lines = path.read_text().splitlines() if path.suffix in suffixes.split() else []
            for number, line in enumerate(lines, 1):
                if pattern.match(line):
                    yield f"{path.relative_to(ROOT)}:{number}: {folder} may not: {line.strip()}"


if __name__ == "__main__":
    found = [
        *offences(INCLUDES, ".hpp .cpp .cuh .cu", "#include"),
        *offences(IMPORTS, ".py .pyi", "(from|import)"),
    ]
    sys.exit("\n".join(found) or None)
