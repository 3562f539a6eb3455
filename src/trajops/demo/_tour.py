"""A tour of the library: a recurrent policy learns from a teacher to track motion clips."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from tqdm import trange

import trajops
from trajops import Episodes, MotionLibrary, MotionSampler
from trajops.demo import _plant as plant

ENVS, WINDOW, STACKED, HIDDEN = 256, 24, 3, 96
WIND, FAILS_BEYOND = 0.05, 0.2
FRAME_BUDGET, GAMMA, BAND = 20_000, 0.1, 90


@dataclass
class Outcome:
    library: MotionLibrary
    sampler: MotionSampler
    curve: list[tuple[float, float]]  # Each update's mean tracking error, and its share of failed steps.
    before: list[float]
    after: list[float]
    played: list[Tensor]


class Policy(nn.Module):
    def __init__(self, coordinates: int) -> None:
        super().__init__()
        inputs = 3 * coordinates * STACKED
        self.gru = nn.GRU(inputs, HIDDEN)
        self.head = nn.Linear(HIDDEN + inputs, coordinates)
        nn.init.zeros_(self.head.weight)  # Untrained, it leaves the plant to itself.
        nn.init.zeros_(self.head.bias)

    def forward(self, stacks: Tensor, episodes: Episodes, state: Tensor | None) -> tuple[Tensor, Tensor]:
        memory, state = trajops.unroll(self.gru, stacks, episodes, state)  # It forgets at every start.
        return self.head(torch.cat([memory, stacks], -1)), state

    def act(self, stack: Tensor, starts: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        force, state = self(stack[None], Episodes.from_starts(starts[None], time_dim=0, last=False), state)
        return force[0], state


def run(library: MotionLibrary, updates: int, seed: int) -> Outcome:
    torch.manual_seed(seed)
    policy = Policy(library.fields["pose"].shape[1])
    sampler = MotionSampler(library.lengths, ENVS, bin_frames=10, uniform_ratio=0.5, half_life=200, seed=seed)
    before = score(play(policy, library), library)
    curve = train(policy, library, sampler, updates)
    played = play(policy, library)
    return Outcome(library, sampler, curve, before, score(played, library), played)


def path_ahead(library: MotionLibrary, clip: Tensor, frame: Tensor) -> Tensor:
    """This frame and the next, `[envs, 2, D]`. At a clip's end, the next is its last again."""
    return library.frames(clip[:, None], frame[:, None] + torch.arange(2))["pose"]


def train(
    policy: Policy, library: MotionLibrary, sampler: MotionSampler, updates: int
) -> list[tuple[float, float]]:
    optimizer = torch.optim.Adam(policy.parameters(), lr=6e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    frame_stack = trajops.FrameStack(STACKED, dim=-1)
    position = velocity = wind = torch.zeros(ENVS, policy.head.out_features)
    starts, curve = torch.ones(ENVS, dtype=torch.bool), []
    state: Tensor | None = None
    stack: Tensor | None = None
    for _ in trange(updates, desc="training", unit="update"):
        first, first_state, history, steps = starts, state, stack, []
        with torch.no_grad():
            for _ in range(WINDOW):
                # An environment that starts is put on its clip, in a new wind.
                path, fresh = path_ahead(library, sampler.clip, sampler.frame), starts[:, None]
                position = torch.where(fresh, path[:, 0], position)
                velocity = torch.where(fresh, path[:, 1] - path[:, 0], velocity)
                wind = torch.where(fresh, WIND * torch.randn_like(wind), wind)

                observation = plant.observe(position, path)
                ideal = plant.ideal_force(position, velocity, wind, path)
                stack = frame_stack.push(observation, starts)
                force, state = policy.act(stack, starts, state)
                position, velocity = plant.move(position, velocity, force, wind)

                error = (position - path[:, 1]).square().mean(1).sqrt()
                failed = error > FAILS_BEYOND
                starts = failed | sampler.step(failed)  # The failed and the ended get new frames.
                steps.append((observation, ideal, starts, error, failed))

        # The window holds each observation once. Stacks and memory are rebuilt from it, through the resets.
        observations, ideals, dones, errors, failures = map(torch.stack, zip(*steps, strict=True))
        episodes = Episodes.from_dones(dones, time_dim=0, first=first)
        stacks = trajops.stack_frames(observations, episodes, STACKED, dim=-1, history=history)
        forces, _ = policy(stacks, episodes, first_state)
        optimizer.zero_grad()
        nn.functional.smooth_l1_loss(forces, ideals, beta=0.1).backward()
        optimizer.step()
        schedule.step()
        curve.append((float(errors.mean()), float(failures.float().mean())))
    return curve


@torch.no_grad()
def play(policy: Policy, library: MotionLibrary) -> list[Tensor]:
    """Every clip whole, with no restarts, as many at once as fit the frame budget."""

    def load(clip: int) -> dict[str, Tensor]:
        path = library.frames(clip, [0, 1])["pose"]
        return {
            "frame": torch.zeros(1, dtype=torch.int64),
            "position": path[:1],
            "velocity": path.diff(dim=0),
            "stack": torch.zeros(1, policy.gru.input_size),
            "state": torch.zeros(1, HIDDEN),
            "played": torch.zeros(int(lengths[clip]), path.shape[1]),
        }

    def step(batch: trajops.InflightBatch) -> Tensor:
        frame, position, starts = batch["frame"], batch["position"], batch["frame"] == 0
        batch["played"][batch.episodes("played").offsets[:-1] + frame] = position
        observation = plant.observe(position, path_ahead(library, batch.ids, frame))
        now = Episodes.from_starts(starts[None], time_dim=0)
        batch["stack"] = trajops.stack_frames(
            observation[None], now, STACKED, dim=-1, history=batch["stack"]
        )[0]
        force, state = policy.act(batch["stack"], starts, batch["state"][None])
        batch["position"], batch["velocity"] = plant.move(
            position, batch["velocity"], force, torch.tensor(WIND)
        )
        batch["state"], batch["frame"] = state[0], frame + 1
        return batch["frame"] == lengths[batch.ids]

    lengths = library.lengths
    scheduler = trajops.InflightScheduler(lengths, FRAME_BUDGET, oversize="alone")
    finished = {clip: state["played"] for clip, state in trajops.run_inflight(scheduler, load, step)}
    return [finished[clip] for clip in range(len(library))]


def score(played: list[Tensor], library: MotionLibrary) -> list[float]:
    """How far each played clip is from its reference, forgiving small shifts in time."""
    return [
        float(trajops.soft_dtw_divergence(path[None], clip["pose"][None], gamma=GAMMA, band=BAND))
        for path, clip in zip(played, library, strict=True)
    ]
