"""A planar biped learns to follow motion clips in MuJoCo, with recurrent PPO.

    pip install -e ".[track]"
    python examples/track_biped.py --out out                           # a generated walk, squat and hop
    python examples/track_biped.py clips/ --source-fps 30 --out out    # Unitree G1 csv files

It writes track.json and track.gif. The parts are in biped/, and docs/tracking.md explains them.
"""

import argparse
import json
from pathlib import Path

import torch
from biped import film, g1, generated, networks, ppo, trials
from biped.reference import Reference


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("clips", nargs="*", help="G1 csv files, folders or globs; without any, clips are generated")
    add("--out", type=Path, default=Path("out"), help="the folder to write to (%(default)s)")
    add("--source-fps", type=float, help="the frame rate of files that state none")
    add("--quat-order", choices=["wxyz", "xyzw"], default="wxyz", help="in the files (%(default)s)")
    add("--starts", choices=ppo.UNIFORM_RATIO, default="adaptive", help="of episodes (%(default)s)")
    add("--steps", type=int, default=800_000, help="environment steps to train for (%(default)s)")
    add("--seed", type=int, default=0)
    return parser


def main(argv=None):
    parser = make_parser()
    args = parser.parse_args(argv)
    if args.steps < 1:
        parser.error(f"--steps must be at least 1, got {args.steps}")
    if not 0 <= args.seed < 2**32:
        parser.error(f"--seed must be from 0 to 2**32 - 1, got {args.seed}")
    try:
        library = g1.load(args.clips, args.source_fps, args.quat_order) if args.clips else generated.library()
        args.out.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        parser.error(str(error).replace("pass source_fps", "pass --source-fps, or SOURCE_FPS to make"))
    reference = Reference(library, loop=not args.clips)
    print(f"Training for {args.steps:,} steps. A first run also compiles the kernels.", flush=True)

    torch.manual_seed(args.seed)
    actor = networks.Actor()
    before = trials.play(actor, reference, args.seed)
    ppo.train(actor, reference, args.steps, args.starts, args.seed)
    after = trials.play(actor, reference, args.seed)

    rows = trials.compare(reference.names, before, after)
    report = {"steps": args.steps, "starts": args.starts, "seed": args.seed, "clips": rows}
    (args.out / "track.json").write_text(json.dumps(report, indent=2) + "\n")
    print("\n     no fall            DTW")
    for row in rows:
        scores = "{before:4.0%} -> {after:4.0%}   {dtw_before:6.3f} -> {dtw_after:.3f}".format_map(row)
        print(f"{scores}   {film.printable(row['name'])}")
    film.save(args.out / "track.gif", reference.names, after)
    print(f"\nWrote track.json and track.gif in {args.out}")


if __name__ == "__main__":
    torch.set_num_threads(1)  # Another count rounds differently, and a seed would not repeat its run.
    main()
