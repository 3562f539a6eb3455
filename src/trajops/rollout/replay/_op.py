"""The ops of a `ReplaySampler`."""

from trajops._runtime.ops import define_op
from trajops.rollout.replay._ring import Add, Drawn, Sample, Update, empty_drawn


def _bodies(function: str) -> dict[str, str]:
    return {backend: f"{__package__}._{backend}:{function}" for backend in ("torch", "numba")}


add_op = define_op(
    "replay_add", Add, results=None, bodies=_bodies("add"), fake=lambda job: None, mutates=["ring"]
)
sample_op = define_op("replay_sample", Sample, results=Drawn, bodies=_bodies("sample"), fake=empty_drawn)
update_op = define_op(
    "replay_update", Update, results=None, bodies=_bodies("update"), fake=lambda job: None, mutates=["ring"]
)
