"""Reads a saved state of any version, and checks its fields before any of them is used."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trajops._runtime.checks import check_float, check_int, describe
from trajops._runtime.state import check_state
from trajops.motion.sampler import _tables as t
from trajops.motion.sampler._layout import check_weights
from trajops.motion.sampler._tables import Tables

VERSION = 2
_INTEGERS = {"seed": 2**64 - 1, "steps": 2**62, "steps_at_sync": 2**62, "samples": 2**62, "rank": 2**62}
_OTHERS = "weight", "scoring", "clip_weights", "clip", "frame", "draws", "counts", "cumulative", "pooled"


def read_state(
    state: Mapping[str, Any], layout: Mapping[str, Any], tables: Tables, weights: Tensor | None
) -> dict[str, Any]:
    """`weights` are for a state of version 1, which has none."""
    saved = dict(check_state(state, "MotionSampler", VERSION, layout, ["scoring"]))
    if not isinstance(saved["scoring"], list):
        raise ValueError(f"state['scoring'] must be a list, got {describe(saved['scoring'])}")
    if saved["version"] == 1:  # Its scoring has no cap, and leaves out a `min_remaining` of 0.
        scoring = [*saved["scoring"], 0][:4]
        saved |= {"clip_weights": weights, "samples": 0, "rank": 0, "scoring": [*scoring, None]}
    check_state(saved, "MotionSampler", VERSION, layout, (*_INTEGERS, *_OTHERS))
    for name, maximum in _INTEGERS.items():
        check_int(f"state[{name!r}]", saved[name], minimum=0, maximum=maximum)
    check_float("state['weight']", saved["weight"], minimum=1, maximum=t.LARGEST_WEIGHT)
    envs = check_int("the state's num_envs", saved["built_for"].get("num_envs"), minimum=1)
    patterns = dict.fromkeys(("clip", "frame", "draws"), tables.draws[:1].expand(envs))
    patterns |= {"counts": tables.counts, "cumulative": tables.cumulative[t.ADAPTIVE]}
    if saved["pooled"] is not None:
        patterns["pooled"] = tables.counts
    for name, pattern in patterns.items():
        values = saved[name]
        if not isinstance(values, Tensor) or (values.shape, values.dtype) != (pattern.shape, pattern.dtype):
            raise ValueError(f"state[{name!r}] must be {describe(pattern)}, got {describe(values)}")
        if not (values.isfinite() & (values >= 0)).all():
            raise ValueError(f"state[{name!r}] must be finite and not negative, got a value that is not")
    return saved | {"clip_weights": check_weights(saved["clip_weights"], len(tables.clips))}
