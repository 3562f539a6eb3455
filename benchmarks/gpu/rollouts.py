"""The cases of returns, scans, windows, replay and frame stacks. Each call finds its episodes anew."""

from functools import partial

import torch

import trajops
from benchmarks.gpu.work import Case, Work, size, with_gradients

GAMMA, LAM, FRAMES = 0.99, 0.95, 4
LONGEST_UNROLLED = 32  # A longer loop takes minutes to compile whole, so only its step is compiled.


def episodes_of(dones):
    return trajops.Episodes.from_dones(dones, time_dim=0)


def flags(device, *shape):
    return torch.rand(shape, device=device) < size(device, 0.02, 0.3)


def scan_of(compile, reverse=False):
    """`h = gates[t] * h + x[t]`, from zero."""
    step = compile(lambda gate, h, term: gate * h + term)

    def scan(gates, x):
        h, every = 0 * x[0], []
        for gate, term in list(zip(gates.unbind(), x.unbind(), strict=True))[:: -1 if reverse else 1]:
            h = step(gate, h, term)
            every.append(h)
        return torch.stack(every[::-1] if reverse else every)

    return scan


def plain_gae(scan, dones, last_value, rewards, values):
    discount, following = GAMMA * ~dones, torch.cat([values[1:], last_value[None]])
    advantages = scan(LAM * discount, rewards + discount * following - values)
    return [advantages, advantages + values]


def plain_vtrace(scan, dones, last_value, rewards, values, log_ratios):
    discount, rho = GAMMA * ~dones, log_ratios.exp().clamp(max=1)

    def errors(estimates):
        return rho * (rewards + discount * torch.cat([estimates[1:], last_value[None]]) - values)

    targets = values + scan(discount * rho, errors(values))
    return [errors(targets), targets]


def returns(estimator, shape, device, _):
    shape = steps, rows = size(device, shape, (3, 2))
    formula, arrays = (plain_gae, 2) if estimator is trajops.gae else (plain_vtrace, 3)

    def plain(compile):
        if steps > LONGEST_UNROLLED:
            return partial(formula, scan_of(compile, reverse=True))
        return compile(partial(formula, scan_of(lambda step: step, reverse=True)))

    return Work(
        lambda: [
            flags(device, *shape),
            torch.randn(rows, device=device),
            *torch.randn(arrays, *shape, device=device),
        ],
        lambda dones, last_value, *given: list(estimator(*given, episodes_of(dones), last_value=last_value)),
        plain,
    )


def lambda_returns(device, _):
    shape = size(device, (64, 4096), (3, 2))

    def ours(dones, *given):
        return with_gradients(partial(trajops.lambda_returns, episodes=episodes_of(dones)), given)

    return Work(lambda: [flags(device, *shape), *torch.randn(2, *shape, device=device)], ours, launches=2)


def next_step_episodes(terminated, truncated):
    """No episode may end at the extra step that follows an end."""
    apart = ~(terminated | truncated).roll(1, 0)
    return trajops.Episodes.from_gymnasium(
        terminated & apart, truncated & apart, time_dim=0, autoreset="next_step", previous=None
    )


def in_next_step_mode(function, launches, device, _):
    shape = size(device, (24, 4096), (3, 2))
    return Work(
        lambda: [*flags(device, 2, *shape), *torch.randn(2, *shape, device=device)],
        lambda terminated, truncated, *given: list(
            function(*given, next_step_episodes(terminated, truncated))
        ),
        launches=launches,
    )


def next_step_gae(rewards, values, episodes):
    return trajops.gae(rewards, values, episodes, last_value=values[0])


def n_step_returns(rewards, _, episodes):
    return trajops.n_step_returns(rewards, episodes, 3)


def window(device, _):
    shape, count = size(device, ((1000, 1000), 4096), ((3, 2), 2))

    def ours(dones, *at):
        index, inside = episodes_of(dones).window(at, range(-2, 14))
        return [*index, inside]

    return Work(
        lambda: [flags(device, *shape), *(torch.randint(end, (count,), device=device) for end in shape)],
        ours,
        launches=0,
    )


def replay_buffer(device, dtype):
    capacity, envs, features, count = size(device, (1000, 256, 48, 1024), (12, 2, 2, 3))
    buffer = trajops.ReplayBuffer(
        capacity, envs, autoreset="same_step", frames=FRAMES, n_step=3, seed=0, device=device
    )

    def draw(*steps):
        obs, reward = (torch.randn(*steps, envs, *rest, device=device) for rest in ([features], []))
        return [obs, reward, flags(device, *steps, envs)]

    def ours(obs, reward, terminated):
        buffer.add(obs, reward, terminated, torch.zeros_like(terminated))
        batch = buffer.sample(count)
        return [batch.obs, batch.next_obs, batch.reward, batch.discount, batch.steps]

    obs, reward, terminated = draw(capacity)
    buffer.extend(obs.to(dtype), reward, terminated, torch.zeros_like(terminated))
    return Work(draw, ours, launches=0, steps=1)


def linear_scan(shape, backward, device, _):
    shape = size(device, shape, (3, 2, 2))

    def run(scan, dones, gates, x, *upstream):
        scan = partial(scan, episodes_of(dones))
        return with_gradients(scan, [gates, x], *upstream) if backward else [scan(gates, x)]

    def plain(compile):
        scan = scan_of(compile)
        return partial(run, lambda episodes, gates, x: scan(gates * ~episodes.starts[..., None], x))

    return Work(
        lambda: [
            flags(device, *shape[:2]),
            torch.rand(shape, device=device),
            *(torch.randn(shape, device=device) for _ in range(1 + backward)),
        ],
        partial(run, lambda episodes, gates, x: trajops.linear_scan(gates, x, episodes)[0]),
        plain,
        # Forward: gates, x and h. Backward: gates, h, and the gradients of all three.
        moved=lambda _, gates, *__: (8 if backward else 3) * gates.nbytes,
        launches=1 + backward,
    )


def stack_frames(shape, images, device, _):
    shape = size(device, shape, (3, 2, 2))

    def plain(dones, x):
        steps, rows = (torch.arange(count, device=device) for count in dones.shape)
        starts = (dones.roll(1, 0) * steps[:, None]).cummax(0).values
        wanted = steps[:, None, None] + torch.arange(1 - FRAMES, 1, device=device)
        return [x[wanted.maximum(starts[..., None]), rows[:, None]]]

    def draw():
        x = 256 * torch.rand(shape, device=device)
        return [flags(device, *shape[:2]), x.byte() if images else x]

    return Work(
        draw,
        lambda dones, x: [trajops.stack_frames(x, episodes_of(dones), FRAMES)],
        lambda compile: compile(plain),
        moved=lambda _, x: (1 + FRAMES) * x.nbytes,
    )


def frame_stack(device, _):
    rows, features = size(device, (4096, 48), (2, 2))
    stack = trajops.FrameStack(FRAMES)

    def plain(compile):
        kept = None

        @compile
        def pushed(old, frame, starts):
            return torch.where(
                starts[:, None, None], frame[:, None], torch.cat([old[:, 1:], frame[:, None]], 1)
            )

        def push(frame, starts):
            nonlocal kept
            kept = pushed(frame[:, None].repeat(1, FRAMES, 1) if kept is None else kept, frame, starts)
            return [kept]

        return push

    return Work(
        lambda: [torch.randn(rows, features, device=device), flags(device, rows)],
        lambda frame, starts: [stack.push(frame, starts)],
        plain,
        steps=size(device, FRAMES + 1, 2),
    )


CASES = [
    Case(
        "linear_scan.forward",
        "T 256, B 512, D 256",
        partial(linear_scan, (256, 512, 256), False),
        {"rate": 0.7},
    ),
    Case(
        "linear_scan.both",
        "T 256, B 512, D 256, with gradients",
        partial(linear_scan, (256, 512, 256), True),
        {"rate": 0.7},
    ),
    Case(
        "linear_scan.long", "T 4,096, B 8, D 256", partial(linear_scan, (4096, 8, 256), False), compiled=False
    ),
    Case("gae.t24", "T 24, B 4,096", partial(returns, trajops.gae, (24, 4096))),
    Case("gae.t2048", "T 2,048, B 64", partial(returns, trajops.gae, (2048, 64))),
    Case("gae.next_step", "T 24, B 4,096", partial(in_next_step_mode, next_step_gae, 1), compiled=False),
    Case("vtrace", "T 24, B 4,096", partial(returns, trajops.vtrace, (24, 4096))),
    Case("lambda_returns", "T 64, B 4,096, with gradients", lambda_returns, compiled=False),
    Case(
        "n_step_returns", "T 24, B 4,096, n 3", partial(in_next_step_mode, n_step_returns, 0), compiled=False
    ),
    # Its offsets are copied from the host, which a graph cannot capture.
    Case("Episodes.window", "4,096 windows of 16 in 1,000,000 steps", window, compiled=False, on_host=True),
    Case(
        "ReplayBuffer", "add 256, draw 1,024 stacks of 48 floats", replay_buffer, compiled=False, on_host=True
    ),
    Case("stack_frames.images", "T 128, B 64, 84 x 84 bytes", partial(stack_frames, (128, 64, 84, 84), True)),
    Case("stack_frames.floats", "T 24, B 4,096, 48 floats", partial(stack_frames, (24, 4096, 48), False)),
    Case("FrameStack", "B 4,096, 48 floats", frame_stack, on_host=True),
]
