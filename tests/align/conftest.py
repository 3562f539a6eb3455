import pytest


@pytest.fixture
def body(monkeypatch):
    """The GPU's body of `align`, with tiles so small that every input spans several."""
    from trajops.align._triton import body

    monkeypatch.setattr(body, "TILE", 4)
    monkeypatch.setattr(body, "MAX_PROGRAMS", 3)  # So that a program takes several tiles.
    return body
