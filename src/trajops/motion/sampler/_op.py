"""The ops that change a sampler's tables."""

import torch
from torch import Tensor

from trajops._runtime.ops import define_op
from trajops.motion.sampler._envs import Placement, place
from trajops.motion.sampler._tables import ADVANCE, Refresh, Update


def _bodies(function: str) -> dict[str, str]:
    return {name: f"trajops.motion.sampler._{name}:{function}" for name in ("torch", "numba", "triton")}


def _fake_update(job: Update) -> Tensor:
    return job.tables.draws.new_empty(job.tables.draws.shape if job.stages & ADVANCE else 0, dtype=torch.bool)


update_op = define_op(
    "update_sampler", Update, results=Tensor, bodies=_bodies("update"), fake=_fake_update, mutates=["tables"]
)
refresh_op = define_op(
    "refresh_sampler",
    Refresh,
    results=None,
    bodies=_bodies("refresh"),
    fake=lambda job: None,
    mutates=["tables"],
)
place_op = define_op(
    "place_sampler",
    Placement,
    results=None,
    bodies={"torch": place},
    fake=lambda job: None,
    mutates=["tables"],
)
