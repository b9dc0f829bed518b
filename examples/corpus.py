"""Reads a text in any encoding, and numbers its characters."""

import json
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import charset_normalizer
import torch
from torch import Tensor

from gpt import CONTEXT

MOST_BYTES = 64 << 20


def read_text(path: Path | None, encoding: str | None = None) -> str:
    if path is None:
        return " ".join("\n".join(topics.values()).split())
    try:
        with path.open("rb") as file:
            raw = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise SystemExit(f"cannot read {str(path)!r}: {error.strerror}") from None
    if len(raw) > MOST_BYTES:
        raise SystemExit(f"{str(path)!r} is larger than {MOST_BYTES >> 20} MiB")
    encoding = encoding or charset_normalizer.detect(raw)["encoding"]
    if encoding is None:
        raise SystemExit(f"{str(path)!r} is not text in any known encoding; try --encoding")
    try:
        text = unicodedata.normalize("NFC", raw.decode(encoding, "replace"))
    except LookupError:
        raise SystemExit(f"there is no text encoding {encoding!r}") from None
    print(f"read {str(path)!r} as {encoding}, with {text.count(chr(0xFFFD))} unreadable characters")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    if len(text) <= CONTEXT:
        raise SystemExit(f"{str(path)!r} has {len(text)} characters, expected more than {CONTEXT}")
    return text


def encode(text: str) -> tuple[list[str], Tensor]:
    letters = sorted(set(text))
    index = {letter: i for i, letter in enumerate(letters)}
    return letters, torch.tensor([index[letter] for letter in text])


def read_documents(path: Path | None, encoding: str | None, field: str) -> list[str]:
    """A JSON Lines file has one in each line's `field`. Any other file is one."""
    text = read_text(path, encoding)
    if path is None or path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return [text]
    documents = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            record = json.loads(line, strict=False) if line.strip() else {field: ""}
        except (ValueError, RecursionError) as error:
            raise SystemExit(f"line {number} of {str(path)!r} is not JSON: {error}") from None
        if not isinstance(record, dict) or not isinstance(record.get(field), str):
            raise SystemExit(
                f"line {number} of {str(path)!r} has no text in {field!r}; try --field"
            )
        documents.append(record[field].encode(errors="replace").decode())  # Half an emoji.
    return list(filter(None, documents))
