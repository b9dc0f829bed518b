"""The manual's text, and what the tests of its recipes share."""

import re
from pathlib import Path

PAGE = Path(__file__).parents[2] / "docs/frameworks.md"


def section(title):
    return PAGE.read_text().split(f"\n## {title}\n")[1].split("\n## ")[0]


def block(title):
    (text,) = re.findall(r"^```python\n(.*?)^```", section(title), re.S | re.M)
    return text


def weights_of(model):
    """As bytes, so that `==` compares bits."""
    return {k: p.detach().full_tensor().numpy().tobytes() for k, p in model.named_parameters()}
