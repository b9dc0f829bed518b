import pytest

from inside import host_gradients


@pytest.fixture(autouse=True)
def small_gradients_leave(monkeypatch):
    monkeypatch.setattr(host_gradients, "LEAST_BYTES", 0)
