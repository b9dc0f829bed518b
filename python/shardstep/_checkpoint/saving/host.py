"""Which machine this process runs on, and how much more memory it may take there."""

import contextlib
import itertools
import re
import socket
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
# For versions 2 and 1: the folder, the limits, the use, and the use that is only cached files.
# Past memory.high a process is not killed, but crawls.
_CONTROLLERS = {
    "": ("", ("memory.max", "memory.high"), "memory.current", r"^(?:in)?active_file (\d+)"),
    "memory": (
        "memory",
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        r"^total_(?:in)?active_file (\d+)",
    ),
}


def name() -> str:
    return socket.gethostname()


def free_bytes() -> int:
    """Linux grants any allocation, and kills later. A container or a Slurm job has a limit too."""
    found = re.findall(r"^MemAvailable: *(\d+) kB", Path("/proc/meminfo").read_text(), re.M)
    room = [1024 * int(each) for each in found]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controller, path = line.split(":", 2)
        if controller in _CONTROLLERS:
            top, limits, use, cached = _CONTROLLERS[controller]
            own = Path(path.lstrip("/"))
            groups = (_CGROUPS / top / each for each in (own, *own.parents))
            for group, limit in itertools.product(groups, limits):
                with contextlib.suppress(OSError, ValueError):  # No limit is "max", or no file.
                    files = re.findall(cached, (group / "memory.stat").read_text(), re.M)
                    left = int((group / limit).read_text()) - int((group / use).read_text())
                    room.append(left + sum(map(int, files)))
    return min(room, default=0)
