"""One valid use of each public op, as a function of keyword arguments that returns tensors."""

from functools import partial

import torch

import trajops
from trajops import Episodes


def episode_views(dones, time_dim, first, x):
    episodes = Episodes.from_dones(dones, time_dim=time_dim, first=first)
    views = episodes.position, episodes.segment_ids, episodes.offsets, episodes.nested(x).values()
    return *views, episodes.unpad(episodes.pad(x)), episodes.unpack(episodes.pack(x))


def from_lengths(lengths):
    episodes = Episodes.from_lengths(lengths)
    return episodes.starts, episodes.lengths


def stack_frames(x, dones, first, **options):
    return (trajops.stack_frames(x, Episodes.from_dones(dones, time_dim=0, first=first), **options),)


def stack_minibatch(x, starts, steps, rows, **options):
    return (trajops.stack_frames(x, Episodes.from_starts(starts, time_dim=0), at=(steps, rows), **options),)


def frame_stack(n, dim, first_frame, frame, starts):
    stack = trajops.FrameStack(n, dim=dim)
    return stack.push(first_frame), stack.peek(frame, starts), stack.push(frame, starts), stack.peek()


def segments(ids, last, x, how, rows):
    episodes = Episodes.from_ids(ids, time_dim=0, last=last)
    return episodes.reduce(x, how), episodes.complete, episodes[1:, rows].lengths


def attention_mask(dones, window):
    return (Episodes.from_dones(dones, time_dim=0)[1:].attention_mask(window),)


def episode_stats(rewards, dones):
    stats, episodes = trajops.EpisodeStats(), Episodes.from_dones(dones, time_dim=0)
    return *stats.update(rewards, episodes), *stats.update(rewards, episodes)


def replay(dones, priorities, count, beta, **options):
    sampler = trajops.ReplaySampler(**options, device="cpu")
    for _ in range(7):
        sampler.add(dones)
    sampler.update(sampler.sample(count), priorities)
    batch = sampler.sample(count, beta=beta)
    return *batch.at, batch.weights, batch.episodes.starts


def replay_buffer(obs, final_obs, reward, terminated, truncated, action, envs, errors, count, **options):
    buffer = trajops.ReplayBuffer(**options, device="cpu")
    for _ in range(2):
        buffer.extend(obs, reward, terminated, truncated, final_obs=final_obs, action=action)
        buffer.restart(envs)
    buffer.update(buffer.sample(count), errors)
    batch = buffer.sample(count)
    return batch.obs, batch.next_obs, batch.reward, batch.discount, batch.weights, batch.fields["action"]


def next_step(rewards, values, terminated, truncated, restarted, autoreset):
    options = {"time_dim": 0, "autoreset": autoreset}
    previous = Episodes.from_gymnasium(terminated, truncated, previous=None, **options)
    episodes = Episodes.from_gymnasium(
        terminated, truncated, previous=previous, restarted=restarted, **options
    )
    returns = trajops.n_step_returns(rewards, episodes, 2)
    return *trajops.gae(rewards, values, episodes, last_value=1.0), *returns, episodes[1:].valid


def window(dones, steps, rows, offsets):
    index, inside = Episodes.from_dones(dones, time_dim=0).window((steps, rows), offsets)
    return *index, inside


def with_episodes(function, dones, **arguments):
    found = function(episodes=Episodes.from_dones(dones, time_dim=0), **arguments)
    return found if isinstance(found, tuple) else (found,)


def lambda_returns(x, **arguments):
    return with_episodes(trajops.lambda_returns, next_values=x, **arguments)


def leaky_sum(x, state):
    if x.ndim != 2 or state.ndim != 1 or not x.dtype == state.dtype == torch.float32:
        return state, state  # Spoiled arguments are for `unroll_cell` to meet, and not for this cell.
    state = (x.sum(-1) + state / 2).tanh()
    return state, state


def motion_sampler(failed, active, envs, clip, frame, **options):
    sampler = trajops.MotionSampler(**options)
    sampler.place(envs, clip, frame)
    sampler.record(failed, active)
    ended = sampler.advance(active), sampler.step(failed)
    sampler.refresh()
    sampler.reset(envs)
    return *ended, sampler.global_frame, sampler.probabilities()


def motion_library(positions, rotations, fps, clip, frame, seconds):
    clips = [
        {"position": positions, "quat": rotations},
        {"position": torch.ones(2, 3, device="cpu"), "quat": torch.eye(4, device="cpu")[:2]},
    ]
    library = trajops.MotionLibrary(clips, fps=fps, quaternions={"quat": "wxyz"})
    return *library.frames(clip, frame).values(), *library.at(clip, seconds).values()


def motion_lookup(library, clip, frame, x):
    return *library.at(clip, x).values(), *library.frames(clip, frame).values()


def motion_loops(library, clip, frame, x):
    return *library.at(clip, x, loop=True).values(), *library.frames(clip, frame, loop=True).values()


def motion_velocities(positions, rotations):
    still = torch.ones(1, 3, device="cpu")
    clips = [
        {"root_pos": positions, "quat": rotations, "poses": positions},
        {"root_pos": still, "quat": torch.eye(4, device="cpu")[:1], "poses": still},
    ]
    library = trajops.MotionLibrary(clips, fps=10, quaternions={"quat": "xyzw"}, rotation_vectors=["poses"])
    sources = {"velocity": "root_pos", "spin": "quat", "turn": "poses"}
    return tuple(library.with_velocities(sources).fields[name] for name in sources)


def relative_poses(x, **arguments):
    return tuple(result for result in trajops.relative_poses(x, **arguments) if result is not None)


def pack_batches(**arguments):
    batches = trajops.pack_batches(**arguments)
    return batches.indices, batches.offsets


def batch_sampler(epoch, start, **options):
    sampler = trajops.BudgetBatchSampler(**options)
    sampler.set_epoch(epoch, start)
    return tuple(torch.tensor(batch, device="cpu") for batch in sampler)


def inflight(limit, released, **options):
    scheduler = trajops.InflightScheduler(**options)
    first = scheduler.admit(limit)
    scheduler.release(released)
    rest = trajops.run_inflight(
        trajops.InflightScheduler(**options),
        lambda id: {"id": torch.tensor([id], device="cpu")},
        lambda batch: batch["id"] >= 0,
    )
    return first, scheduler.admit(), *(state["id"] for _, state in rest)


def stream_batches(sizes, **options):
    batches = trajops.stream_batches(range(len(sizes)), sizes.__getitem__, **options)
    return tuple(torch.tensor(batch, device="cpu") for batch in batches)


def collate_packed(x, y):
    return trajops.collate_packed([x, y])[:3]


def from_costs(function, x, **options):
    found = function(x, **options)
    return tuple(found) if isinstance(found, list) else (found,)


def _one(function):
    return lambda **arguments: (function(**arguments),)


def build(scale=1, seed=0):
    """`{name: (function, arguments)}`, the same in every process. `scale` multiplies the batches.

    An op that is differentiable calls its input `x`.
    """
    random = torch.Generator().manual_seed(seed)
    steps, rows = 6, 3 * scale

    def floats(*shape):
        return torch.randn(shape, generator=random)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=random)

    def flags(*shape):
        return integers(0, 3, *shape) == 0

    gru = torch.nn.GRU(4, 5)
    gru.load_state_dict({name: floats(*value.shape) / 3 for name, value in gru.state_dict().items()})
    rollout = {"x": floats(steps, rows, 4), "dones": flags(steps, rows)}
    returns = {name: floats(steps, rows) for name in ("rewards", "values", "final_values")}
    dones = flags(steps, rows)
    returns |= {
        "dones": dones,
        "terminated": dones & flags(steps, rows),
        "last_value": floats(rows),
        "gamma": 0.9,
    }
    ends = {key: returns[key] for key in ("rewards", "dones", "terminated")}
    ends["gamma"] = floats(steps, rows).sigmoid()
    lengths = {"x_lengths": integers(1, 8, rows), "y_lengths": integers(1, 10, rows), "band": 2}
    pair = {"x": floats(rows, 7, 2), "y": floats(rows, 9, 2), **lengths}
    soft = pair | {"gamma": 0.5}
    costs, pattern = lengths | {"x": floats(rows, 7, 9)}, {"steps": "symmetric2", "penalty": 0.3}
    items = {"sizes": integers(1, 6, 4 * rows, 2), "budget": [11, 12], "max_items": 4}
    many = {"x": floats(9, 7, 2), "x_lengths": integers(1, 8, 9), "band": None}
    clips = [{"position": floats(n, 3), "quat": torch.nn.functional.normalize(floats(n, 4))} for n in (5, 9)]
    library = trajops.MotionLibrary(clips, fps=10, quaternions={"quat": "wxyz"})
    walks = [{"body_pos_w": floats(n, 2, 3), "poses": floats(n, 6), "yaw": floats(n)} for n in (5, 9)]
    walks = trajops.MotionLibrary(walks, fps=10, rotation_vectors=["poses"], angles=["yaw"])
    apart = torch.arange(steps)[:, None] % 2 == 1  # No episode ends at step 0, or just after another.
    return {
        "Episodes": (episode_views, rollout | {"time_dim": 0, "first": flags(rows)}),
        "from_lengths": (from_lengths, {"lengths": integers(0, 4, rows)}),
        "stack_frames": (
            stack_frames,
            rollout
            | {
                "first": flags(rows),
                "n": 3,
                "dim": -1,
                "history": floats(rows, 12),
                "next_frames": floats(steps, rows, 4),
            },
        ),
        "stack_frames at": (
            stack_minibatch,
            {
                "x": rollout["x"],
                "starts": flags(steps, rows),
                "n": 3,
                "circular": True,
                "padding": "constant",
                "value": 7,
            }
            | {"steps": integers(0, steps, 2 * rows), "rows": integers(0, rows, 2 * rows)},
        ),
        "FrameStack": (
            frame_stack,
            {
                "n": 3,
                "dim": None,
                "first_frame": floats(rows, 4),
                "frame": floats(rows, 4),
                "starts": flags(rows),
            },
        ),
        "unroll": (
            partial(with_episodes, trajops.unroll),
            rollout | {"rnn": gru, "state": floats(1, rows, 5), "initial": floats(1, 1, 5)},
        ),
        "unroll_cell": (
            partial(with_episodes, partial(trajops.unroll_cell, leaky_sum)),
            rollout | {"state": floats(rows), "initial": floats(1)},
        ),
        "linear_scan": (
            partial(with_episodes, trajops.linear_scan),
            rollout | {"gates": floats(steps, rows, 4).sigmoid(), "state": floats(rows, 4), "reverse": False},
        ),
        "gae": (partial(with_episodes, trajops.gae), returns | {"lam": 0.8}),
        "gae with a mask": (
            partial(with_episodes, trajops.gae),
            returns | {"mask": ~flags(steps, rows), "lam": floats(steps, rows).sigmoid()},
        ),
        "vtrace": (
            partial(with_episodes, trajops.vtrace),
            returns | {"log_ratios": floats(steps, rows), "rho_clip": 1.5, "lam": 0.9},
        ),
        "lambda_returns": (lambda_returns, ends | {"x": floats(steps, rows), "lam": 0.8}),
        "n_step_returns": (partial(with_episodes, trajops.n_step_returns), ends | {"n": 3}),
        "reduce": (
            segments,
            {"ids": integers(0, 2, steps, rows), "last": flags(rows), "x": rollout["x"], "how": "mean"}
            | {"rows": integers(0, rows, 2)},
        ),
        "attention_mask": (attention_mask, {"dones": rollout["dones"], "window": 3}),
        "EpisodeStats": (episode_stats, {"rewards": returns["rewards"], "dones": rollout["dones"]}),
        "ReplaySampler": (
            replay,
            {"capacity": 5, "num_envs": rows, "length": 2, "history": 1, "alpha": 0.5, "seed": 1}
            | {"dones": flags(rows), "priorities": floats(4).exp(), "count": 4, "beta": 0.5},
        ),
        "soft_dtw": (_one(trajops.soft_dtw), soft),
        "soft_dtw_divergence": (_one(trajops.soft_dtw_divergence), soft | {"cost": "cosine"}),
        "soft_alignment": (_one(trajops.soft_alignment), soft),
        "soft_dtw_from_cost": (partial(from_costs, trajops.soft_dtw_from_cost), costs),
        "dtw_from_cost": (partial(from_costs, trajops.dtw_from_cost), costs | pattern),
        "dtw_path_from_cost": (partial(from_costs, trajops.dtw_path_from_cost), costs),
        "monotonic_alignment": (
            partial(from_costs, trajops.monotonic_alignment),
            {"x": floats(rows, 3, 9), "x_lengths": integers(1, 4, rows), "y_lengths": integers(3, 10, rows)},
        ),
        "soft_dtw with steps": (
            _one(trajops.soft_dtw),
            soft | pattern | {"band": None, "open_begin": True, "open_end": True},
        ),
        "warp": (
            _one(trajops.warp),
            {
                "x": pair["x"],
                "onto": pair["y"],
                "x_lengths": lengths["x_lengths"],
                "onto_lengths": lengths["y_lengths"],
                "band": 2,
            },
        ),
        "nearest_dtw": (
            trajops.nearest_dtw,
            many | {"y": pair["y"], "y_lengths": lengths["y_lengths"], "k": 2},
        ),
        "dtw_search": (
            trajops.dtw_search,
            {"query": pair["x"], "stream": floats(40, 2), "k": 2, "penalty": 0.5},
        ),
        "dtw_search in windows": (
            trajops.dtw_search,
            {"query": pair["x"], "stream": floats(40, 2), "fixed_length": True, "normalize": True, "band": 2},
        ),
        "dtw_kmeans": (
            trajops.dtw_kmeans,
            {"x": many["x"], "lengths": many["x_lengths"], "k": 2, "max_iter": 2, "seed": 1},
        ),
        "dtw": (_one(trajops.dtw), pair),
        "dtw_path": (lambda **arguments: tuple(trajops.dtw_path(**arguments)), pair),
        "pairwise_dtw": (
            _one(trajops.pairwise_dtw),
            many | {"y": pair["y"], "y_lengths": lengths["y_lengths"], "gamma": 0},
        ),
        "barycenter": (
            _one(trajops.barycenter),
            {
                "x": pair["x"],
                "lengths": lengths["x_lengths"],
                "weights": floats(rows).abs(),
                "init": floats(5, 2),
                "max_iter": 1,
            },
        ),
        "MotionSampler": (
            motion_sampler,
            {
                "clip_lengths": torch.tensor([5, 9]),
                "num_envs": rows,
                "bin_frames": 2,
                "kernel_size": 2,
                "min_remaining": 2,
                "seed": 1,
            }
            | {"clip_weights": torch.tensor([1.0, 3.0]), "failed": flags(rows), "active": ~flags(rows)}
            | {"envs": torch.tensor([2, 0]), "clip": torch.tensor([1, 0]), "frame": torch.tensor([8, 2])},
        ),
        "MotionLibrary": (
            motion_library,
            {"positions": floats(5, 3), "rotations": torch.nn.functional.normalize(floats(5, 4)), "fps": 10}
            | {
                "clip": integers(0, 2, rows),
                "frame": integers(0, 5, rows),
                "seconds": floats(rows).abs() / 4,
            },
        ),
        "MotionLibrary.at": (
            partial(motion_lookup, library),
            {"clip": integers(0, 2, rows), "frame": integers(0, 5, rows)} | {"x": floats(rows).abs() / 4},
        ),
        "MotionLibrary.at in a loop": (
            partial(motion_loops, walks),
            {"clip": integers(0, 2, rows), "frame": integers(0, 50, rows), "x": floats(rows)},
        ),
        "with_velocities": (
            motion_velocities,
            {"positions": floats(5, 3), "rotations": torch.nn.functional.normalize(floats(5, 4))},
        ),
        "relative_poses": (
            relative_poses,
            {"x": floats(rows, 5, 3), "quat": floats(rows, 5, 4), "order": "xyzw", "heading_only": True}
            | {"origin_pos": floats(rows, 3), "origin_quat": floats(rows, 4), "up": "y"},
        ),
        "pack_batches": (pack_batches, items),
        "pack_batches padded": (pack_batches, items | {"padded": True, "multiple_of": 2}),
        "stream_batches": (
            partial(stream_batches, items["sizes"].tolist()),
            {"budget": torch.tensor([11, 12]), "max_items": 4, "buffer": 7},
        ),
        "collate_packed": (collate_packed, {"x": floats(4, 2), "y": floats(rows, 2)}),
        "BudgetBatchSampler": (
            batch_sampler,
            items | {"epoch": 1, "start": 1, "seed": 2, "rank": 1, "world_size": 2},
        ),
        "InflightScheduler": (inflight, items | {"limit": [9, 9], "released": torch.tensor([0])}),
        "from_gymnasium": (
            next_step,
            {key: returns[key] for key in ("rewards", "values")}
            | {key: flags(steps, rows) & apart for key in ("terminated", "truncated")}
            | {"restarted": flags(rows), "autoreset": "next_step"},
        ),
        "window": (
            window,
            {"dones": rollout["dones"], "steps": integers(0, steps, 5), "rows": integers(0, rows, 5)}
            | {"offsets": integers(-4, 5, 3)},
        ),
        "ReplayBuffer": (
            replay_buffer,
            {"capacity": 9, "num_envs": rows, "autoreset": "same_step", "frames": 2, "dim": -1, "n_step": 2}
            | {"alpha": 0.5, "seed": 1, "count": 4, "errors": floats(4), "envs": integers(0, rows, 1)}
            | {key: floats(steps, rows, 4) for key in ("obs", "final_obs")}
            | {key: flags(steps, rows) for key in ("terminated", "truncated")}
            | {"reward": floats(steps, rows), "action": integers(0, 9, steps, rows)},
        ),
    }


NAMES = list(build())
# An op that is named in none of these sets must be differentiable in `x`, and trace as one graph.
IN_CHUNKS = {"pairwise_dtw"}
ON_THE_HOST = {  # They read values to decide on shapes, or on what to do next.
    "Episodes",
    "from_lengths",
    "reduce",
    "EpisodeStats",
    "ReplaySampler",
    "ReplayBuffer",
    "FrameStack",
    "dtw_path",
    "dtw_path_from_cost",
    "barycenter",
    "dtw_kmeans",
    "MotionSampler",
    "MotionLibrary",
    "with_velocities",
    "pack_batches",
    "pack_batches padded",
    "stream_batches",
    "BudgetBatchSampler",
    "InflightScheduler",
}
_NO_GRADIENT = "Episodes", "dtw_path", "dtw_path_from_cost", "monotonic_alignment", "barycenter", "dtw_kmeans"
DIFFERENTIABLE = [name for name, (_, given) in build().items() if "x" in given and name not in _NO_GRADIENT]


def run_all(scale=1, gradients=True):
    """Every op's results, and with `gradients` its gradient in x where it has one."""
    results = {}
    for name, (function, arguments) in build(scale).items():
        if gradients and name in DIFFERENTIABLE:
            x = arguments["x"].clone().requires_grad_()
            outputs = function(**arguments | {"x": x})
            outputs = (*outputs, *torch.autograd.grad(outputs[0].square().sum(), x))
        else:
            outputs = function(**arguments)
        results[name] = [output.detach() for output in outputs]
    return results
