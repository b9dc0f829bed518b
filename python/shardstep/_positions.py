"""The names of parameters that were given none."""

import functools
import re


@functools.cache
def by_position(group: int, position: int) -> str:
    return f"group{group}.param{position}"


@functools.cache
def is_position(name: str) -> bool:
    return re.fullmatch(r"group\d+\.param\d+", name) is not None
