"""One vector frame stack beside one for each environment: `python -m benchmarks.interop.gymnasium`."""

import gymnasium as gym
import numpy as np

from benchmarks.harness import duration, print_machine, print_table, race
from benchmarks.headline import headline
from trajops.interop.gymnasium import FrameStackObservation


def cartpole():
    return gym.make("CartPole-v1")


def cartpole_with_images():
    image = np.zeros((84, 84), np.uint8)

    def draw(state):
        image[0] = int(state[0] * 100) % 256
        return image.copy()

    return gym.wrappers.TransformObservation(cartpole(), draw, gym.spaces.Box(0, 255, image.shape, np.uint8))


def row(name, make, count):
    envs = {
        "bare": gym.vector.SyncVectorEnv([make] * count),
        "each": gym.vector.SyncVectorEnv([lambda: gym.wrappers.FrameStackObservation(make(), 4)] * count),
        "ours": FrameStackObservation(gym.vector.SyncVectorEnv([make] * count), 4),
    }
    actions = np.arange(count) % 2
    for env in envs.values():
        env.reset(seed=0)
    for _ in range(30):
        assert np.array_equal(envs["ours"].step(actions)[0], envs["each"].step(actions)[0])
    times = race(
        {kind: lambda env=env: env.step(actions) for kind, env in envs.items()}, seconds=0.45, rounds=9
    )
    headline(f"a step of {count} x {name} with stacks", "Gymnasium's wrapper", times["each"], times["ours"])
    return f"{count} x {name}", *map(duration, times.values()), f"{times['each'] / times['ours']:.3g} x"


def main():
    print_machine("gymnasium")
    cases = [
        ("4 floats", cartpole, 1),
        ("4 floats", cartpole, 64),
        ("84 x 84 bytes", cartpole_with_images, 64),
    ]
    print_table(
        "A step of a SyncVectorEnv of CartPoles, with stacks of 4",
        ["observations", "no stacks", "Gymnasium's wrapper on each", "trajops", "speed-up"],
        (row(*case) for case in cases),
    )


if __name__ == "__main__":
    main()
