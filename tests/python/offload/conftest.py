import pytest

from inside import host_gradients


@pytest.fixture(autouse=True)
def all_gradients_leave(monkeypatch):
    monkeypatch.setattr(host_gradients, "LEAST_BYTES", 0)
    monkeypatch.setattr(host_gradients, "DEVICE_TYPES", {"cpu", "cuda"})
