"""Relaxes Lennard-Jones clusters with batched FIRE, under budgets of atoms and pairs.

    python examples/relax_clusters.py --checkpoint clusters.pt

Each cluster is first relaxed roughly, with a cutoff and a neighbour list. It then joins the queue again,
for a second stage with all pairs.

Interrupt it at any time: the same command goes on from the last checkpoint, which holds the clusters in
flight. One that blows up or does not converge is reported, and the others go on. Lengths are in sigma and
energies in epsilon. FIRE is from Bitzek et al. 2006, with ASE's order of steps.
"""

import argparse
import math
import sys
import time
from pathlib import Path

import torch

import trajops

BUDGET = (4096, 80_000)  # Atoms, pairs.
ROUGH, EXACT = {"cutoff": 2.0, "fmax": 0.1}, {"cutoff": math.inf, "fmax": 1e-3}
SKIN = 0.5  # How far the neighbour list reaches past the cutoff.
MAX_STEPS = 5000  # Of each stage.
DT, DT_MAX, MAX_MOVE, MIX = 0.02, 0.08, 0.2, 0.1
ICOSAHEDRON_ENERGY = -44.326801  # Wales and Doye 1997.


def icosahedron():
    golden = (1 + 5**0.5) / 2
    corners = torch.tensor([[0, y, z] for y in (-1, 1) for z in (-golden, golden)], dtype=torch.float64)
    shell = torch.cat([corners.roll(shift, 1) for shift in range(3)])
    return torch.cat([shell.new_zeros(1, 3), 1.1 * shell / shell[0].norm()])


def make_starts(count):
    """A perturbed icosahedron, then perturbed pieces of an fcc crystal of 5 to 60 atoms."""
    generator = torch.Generator().manual_seed(0)
    grid = torch.cartesian_prod(*[torch.arange(-4, 5)] * 3)
    sites = grid[grid.sum(1) % 2 == 0].double() * 1.1 / 2**0.5
    starts = []
    for item in range(count):
        atoms = int(torch.randint(5, 61, (), generator=generator))
        centre = torch.rand(3, generator=generator, dtype=torch.float64)
        start = sites[(sites - centre).norm(dim=1).argsort()[:atoms]] if item else icosahedron()
        starts.append(start + 0.06 * torch.randn(start.shape, generator=generator, dtype=torch.float64))
    return starts


def first_state(positions, stage, steps=0):
    return {
        "positions": positions,
        "velocities": torch.zeros_like(positions),
        "pairs": torch.triu_indices(len(positions), len(positions), 1).T,
        "listed_at": positions.clone(),  # Where the atoms were when the pairs were listed.
        **{name: positions.new_full([1], value) for name, value in stage.items()},
        "energy": positions.new_zeros(1),
        "dt": positions.new_full([1], DT),
        "mix": positions.new_full([1], MIX),
        "downhill": 0,  # Steps since the last one that went uphill.
        "steps": 0,
        "earlier_steps": steps,
    }


def update_neighbours(batch):
    """List the pairs anew, once two atoms could have crossed the skin."""
    atoms = batch.episodes("positions")
    moved = (batch["positions"] - batch["listed_at"]).norm(dim=1)
    if ((moved > SKIN / 2) & batch["cutoff"].isfinite()[atoms.segment_ids]).any():
        padded = atoms.pad(batch["positions"], value=math.nan)
        near = (torch.cdist(padded, padded) < batch["cutoff"][:, None, None] + SKIN).triu(1)
        batch.replace("pairs", near.nonzero()[:, 1:], lengths=near.sum((1, 2)))
        batch["listed_at"] = batch["positions"].clone()


def energies_and_forces(batch):
    positions, owner = batch["positions"], batch.episodes("pairs").segment_ids
    # A pair's indices are local to its cluster.
    first, second = batch["pairs"].T + batch.episodes("positions").offsets.index_select(0, owner)
    coordinates = positions.T.contiguous()
    apart = torch.stack([axis.index_select(0, first) - axis.index_select(0, second) for axis in coordinates])
    inverse_square = 1 / apart.square().sum(0)
    attraction = inverse_square**3 * (inverse_square > (batch["cutoff"] ** -2).index_select(0, owner))
    energies = torch.zeros_like(batch["energy"]).index_add_(0, owner, 4 * attraction * (attraction - 1))
    push = apart * (24 * attraction * (2 * attraction - 1) * inverse_square)
    forces = torch.zeros_like(coordinates)
    for total, along in zip(forces, push, strict=True):
        total.index_add_(0, first, along).index_add_(0, second, along, alpha=-1)
    return energies, forces.T


def fire_step(batch):
    """One step for every cluster that has not converged. Returns which have."""
    owner = batch.episodes("positions").segment_ids

    def dot(a, b):
        return torch.zeros_like(batch["energy"]).index_add_(0, owner, (a * b).sum(1))

    update_neighbours(batch)
    batch["energy"], forces = energies_and_forces(batch)
    if not forces.isfinite().all():
        raise FloatingPointError("the forces are not finite")
    too_large = forces.norm(dim=1) >= batch["fmax"][owner]
    strained = torch.zeros_like(batch["steps"]).index_add_(0, owner, too_large.long())
    moving = strained > 0

    velocities, dt, mix = batch["velocities"], batch["dt"], batch["mix"]
    downhill = dot(forces, velocities) > 0
    turn = mix * (dot(velocities, velocities) / dot(forces, forces)).sqrt()
    velocities = (1 - mix)[owner, None] * velocities + turn[owner, None] * forces
    velocities = torch.where(downhill[owner, None], velocities, 0)
    faster = downhill & (batch["downhill"] > 5)
    dt = torch.where(faster, (1.1 * dt).clamp(max=DT_MAX), dt)
    batch["dt"] = dt = torch.where(downhill | (batch["steps"] == 0), dt, dt / 2)
    batch["mix"] = torch.where(faster, 0.99 * mix, torch.where(downhill, mix, MIX))
    batch["downhill"] = torch.where(downhill, batch["downhill"] + 1, 0)

    batch["velocities"] = velocities = velocities + dt[owner, None] * forces
    stride = torch.minimum(dt, MAX_MOVE / dot(velocities, velocities).sqrt())
    batch["positions"] += torch.where(moving[owner, None], stride[owner, None] * velocities, 0)
    batch["steps"] += moving
    return ~moving


def all_steps(state):
    return int(state["earlier_steps"] + state["steps"])


def sizes_of(starts):
    """Atoms, and the most pairs that a neighbour list could hold."""
    return torch.tensor([[len(start), len(start) * (len(start) - 1) // 2] for start in starts])


def relax_in_flight(starts, checkpoint=None, save_every=2.0):
    """`{id: (energy, steps)}`, with an error's text for a cluster that failed, and each step's occupancy."""
    scheduler = trajops.InflightScheduler(sizes_of(starts), BUDGET)
    results, history, saved_at = {}, [], time.monotonic()
    rough = []  # (cluster, positions, steps) of each item that was added for the second stage.

    def cluster_of(item):
        return item if item < len(starts) else rough[item - len(starts)][0]

    def load(item):
        if item < len(starts):
            return first_state(starts[item], ROUGH)
        _, positions, steps = rough[item - len(starts)]
        return first_state(positions, EXACT, steps)

    def save():
        # One file, replaced whole: the results and the run can never disagree.
        partial = checkpoint.with_name(checkpoint.name + ".partial")
        torch.save((run.state_dict(), results, rough), partial)
        partial.replace(checkpoint)

    def step(batch):
        nonlocal saved_at
        if checkpoint and time.monotonic() - saved_at >= save_every:
            save()
            saved_at = time.monotonic()
        history.append(scheduler.occupancy)
        return fire_step(batch)

    def on_failure(item, error):
        results[cluster_of(item)] = f"{type(error).__name__}: {error}"

    run = trajops.run_inflight(
        scheduler, load, step, max_steps=MAX_STEPS, on_failure=on_failure, progress=True
    )
    if checkpoint and checkpoint.exists():
        state, results, rough = torch.load(checkpoint, weights_only=True)
        scheduler.add(sizes_of([positions for _, positions, _ in rough]))
        try:
            run.load_state_dict(state)
        except ValueError as error:
            sys.exit(f"{checkpoint} is from a run with other clusters: {error}")
        print(f"Resuming: {len(results):,} of {len(starts):,} clusters are done.")

    for item, state in run:
        if item < len(starts):
            rough.append((item, state["positions"], all_steps(state)))
            scheduler.add(sizes_of([state["positions"]]))
        else:
            results[cluster_of(item)] = (state["energy"].item(), all_steps(state))
    if checkpoint:
        save()
    return results, history


def relax_in_fixed_batches(starts):
    """The same, in well packed batches that each wait for their slowest member."""
    sizes, results, history = sizes_of(starts), {}, []

    def relax(ids, states):
        def step(batch):
            finished = fire_step(batch)
            history.append(sizes[ids[batch.ids][~finished]].sum(0) / torch.tensor(BUDGET))
            return finished.all().expand(len(finished))

        scheduler = trajops.InflightScheduler(sizes[ids], BUDGET)
        finished = dict(trajops.run_inflight(scheduler, states.__getitem__, step))
        return [finished[place] for place in range(len(ids))]

    for ids in trajops.pack_batches(sizes, BUDGET):
        rough = relax(ids, [first_state(starts[item], ROUGH) for item in ids])
        exact = relax(ids, [first_state(state["positions"], EXACT, all_steps(state)) for state in rough])
        for item, state in zip(ids.tolist(), exact, strict=True):
            results[item] = (state["energy"].item(), all_steps(state))
    return results, history


def timed(name, relax, *arguments):
    began = time.perf_counter()
    results, history = relax(*arguments)
    if history:
        atoms, pairs = torch.stack(history).mean(0).tolist()
        print(
            f"{name}: {time.perf_counter() - began:.1f} s, {len(history):,} steps, "
            f"occupancy {atoms:.1%} of atoms and {pairs:.1%} of pairs"
        )
    return results, history


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clusters", type=int, default=2000)
    parser.add_argument("--checkpoint", type=Path, help="a file to save progress in, and to resume from")
    parser.add_argument("--plot", type=Path, help="a picture file for the occupancy")
    options = parser.parse_args(arguments)
    if options.clusters < 1:
        parser.error("--clusters must be at least 1")
    for path in filter(None, (options.checkpoint, options.plot)):
        path.parent.mkdir(parents=True, exist_ok=True)

    starts = make_starts(options.clusters)
    resumed = options.checkpoint and options.checkpoint.exists()
    results, history = timed("In flight", relax_in_flight, starts, options.checkpoint)
    print(f"Icosahedron: {results[0][0]:.6f} (published: {ICOSAHEDRON_ENERGY})")
    relaxed = [item for item, result in sorted(results.items()) if not isinstance(result, str)]
    for item in sorted(results.keys() - relaxed):
        print(f"Cluster {item} failed with {results[item]}")
    if options.plot and history:
        from trajops import plot

        plot.occupancy(history, ["atoms", "pairs"]).figure.savefig(options.plot)
    if not resumed:  # A part of a run cannot be compared with a whole one.
        fixed, _ = timed("Fixed batches", relax_in_fixed_batches, [starts[item] for item in relaxed])
        differences = (abs(fixed[place][0] - results[item][0]) for place, item in enumerate(relaxed))
        print(f"Largest difference in energy: {max(differences):.1e}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit("Interrupted. With --checkpoint, the same command resumes.")
