import pytest


@pytest.fixture
def small_blocks(monkeypatch):
    """Sets the frames in a block and in a piece of a search, so that a short stream has many."""

    def set_sizes(block, piece):
        monkeypatch.setattr("trajops.align.search.BLOCK", block)
        monkeypatch.setattr("trajops.align.search._PIECE_ELEMENTS", piece)
        monkeypatch.setattr("trajops.align.search._FIRST_PIECE", 5)
        monkeypatch.setattr("trajops.align.search._GPU_SCALE", 1)

    return set_sizes


@pytest.fixture
def tiles(monkeypatch):
    """The GPU's body of `align`, with tiles so small that every input spans several."""
    from trajops.align.gpu import tiles

    monkeypatch.setattr(tiles, "TILE", 4)
    monkeypatch.setattr(tiles, "MAX_PROGRAMS", 3)  # So that a program takes several tiles.
    return tiles
