import os

import pytest

from ranks import stop_ranks

os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(autouse=True, scope="module")
def ranks_of_its_own():
    """One framework's patches must not reach the next."""
    yield
    stop_ranks()
