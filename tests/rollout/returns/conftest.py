from contextlib import suppress

import pytest
import torch


@pytest.fixture(autouse=True)
def _small_tiles(monkeypatch):
    """In Triton's interpreter, small inputs must span several tiles. It is much quicker, too."""
    if not torch.cuda.is_available():
        with suppress(ImportError):
            monkeypatch.setattr("trajops.rollout.returns.gpu.TILE", (4, 2))
            monkeypatch.setattr("trajops.rollout.returns.gpu.TIME_LAST_TILE", (2, 4))
            monkeypatch.setattr("trajops.rollout.returns.gpu.ONE_ROW_STEPS", 4)
