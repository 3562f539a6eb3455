"""The ops that change a sampler's tables."""

import torch
from torch import Tensor

from trajops._runtime.distributed import key_for
from trajops._runtime.ops import define_op
from trajops.motion.sampler._envs import Placement, place
from trajops.motion.sampler._tables import ADVANCE, KEY, Refresh, Rekey, Update


def _bodies(function: str) -> dict[str, str]:
    return {name: f"trajops.motion.sampler._{name}:{function}" for name in ("torch", "numba", "triton")}


def _fake_update(job: Update) -> Tensor:
    return job.tables.draws.new_empty(job.tables.draws.shape if job.stages & ADVANCE else 0, dtype=torch.bool)


def _rekey(job: Rekey) -> None:
    job.tables.integers[KEY].fill_(key_for(int(job.seed), job.rank))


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
# An op, as a compiler cannot follow the hash.
rekey_op = define_op(
    "rekey_sampler", Rekey, results=None, bodies={"torch": _rekey}, fake=lambda job: None, mutates=["tables"]
)
place_op = define_op(
    "place_sampler",
    Placement,
    results=None,
    bodies={"torch": place},
    fake=lambda job: None,
    mutates=["tables"],
)
