"""The paths that users give."""

import os
import re

from ..._core import BadTypeError, BadValueError
from ..._errors import quoted

# pathlib has already made "s3://bucket" into "s3:/bucket".
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")


def text_of_path(call: str, path: object) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        raise BadTypeError(f"{call}: path is a {type(path).__name__}, expected a str or Path")
    if not (text := os.fsdecode(path)) or "\0" in text:
        raise BadValueError(f"{call}: path is {quoted(text)}, expected a name")
    return text


def local_path(call: str, path: object) -> str:
    """Return the path with `~` expanded."""
    text = text_of_path(call, path)
    if _URL.match(text):
        raise BadValueError(
            f"{call}: {quoted(text)} is a URL, expected a path; "
            "use a local or mounted directory, and copy the files from there"
        )
    return os.path.expanduser(text)
