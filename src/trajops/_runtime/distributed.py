"""This process's place among those of `torch.distributed`."""

import hashlib
import os

import torch.distributed as dist


def process_group_place() -> tuple[int, int] | None:
    """The rank and world size of the default process group, if there is one."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else None


def present_rank() -> int:
    place = process_group_place()
    return place[0] if place else int(os.environ.get("RANK") or 0)  # torchrun sets it before a group exists.


def key_for(seed: int, rank: int | str) -> int:
    """The int64 key of a rank's random numbers."""
    return digest_of(f"{seed} {rank}", 8)


def digest_of(text: str, size: int) -> int:
    """A signed integer of `size` bytes that is the same in every process."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:size], "little", signed=True)
