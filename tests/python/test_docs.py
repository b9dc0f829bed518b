import re
from pathlib import Path

import pytest
import torch

from runs import FORMAT_1, Run

ROOT = Path(__file__).parents[2]


def example_of(page):
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1], names)
    return names


@pytest.mark.parametrize("page", ["README.md", "docs/core.md", "docs/vocab.md"])
def test_the_first_example_runs(page):
    assert example_of(page)["opt"].skipped_steps == 0


def test_the_format_pages_reader_reads_format_1():
    names = example_of("docs/checkpoint-format.md")
    run = Run()
    run.opt.load(FORMAT_1)
    assert torch.equal(names["read"](FORMAT_1, "matrix", "weight"), run.weights["matrix"])
