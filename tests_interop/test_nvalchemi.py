import random
from types import SimpleNamespace

import pytest
import torch
from nvalchemi.dynamics import SizeAwareSampler as Original

from examples.relax_clusters import make_starts
from tests_interop.nvalchemi_jobs import Clusters, Paths, Sized, find_paths, relax
from trajops.interop.nvalchemi import SizeAwareSampler


def items(systems):
    return [None if system is None else system.item.item() for system in systems]


def test_a_relaxation_gives_the_originals_energies():
    dataset, energies = Clusters([start for start in make_starts(50) if len(start) < 16][:6]), []
    for build in (Original, SizeAwareSampler):
        sampler = build(dataset, max_atoms=40, max_edges=None, max_batch_size=4)
        relaxed = relax(sampler)
        assert sampler.exhausted
        assert (
            sorted(relaxed.item.view(-1).tolist())
            == sorted(relaxed.system_id.view(-1).tolist())
            == [*range(6)]
        )
        energies.append(relaxed.energy.view(-1)[relaxed.item.view(-1).argsort()].tolist())
    assert energies[1] == pytest.approx(energies[0], abs=1e-5)
    assert energies[1][0] == pytest.approx(-44.326801, abs=1e-5)


def test_a_nudged_elastic_band_gives_the_originals_paths():
    images, energies = [5, 7, 3, 5, 4], []
    for build in (Original, SizeAwareSampler):
        sampler = build(Paths(images), max_atoms=60, max_batch_size=2, by_group=True)
        found = find_paths(sampler, sum(images))
        assert sampler.exhausted
        assert sorted(found.system_id.view(-1).tolist()) == list(range(sum(images)))
        assert torch.equal(found.group_id, found.item)
        assert found.group_id.view(-1).bincount().tolist() == images
        energies.append(found.energy.view(-1)[found.group_id.view(-1).argsort(stable=True)].tolist())
    assert energies[1] == pytest.approx(energies[0], abs=1e-3)
    assert energies[1][2] - energies[1][0] > 0.5  # The barrier.


@pytest.mark.parametrize(("dataset", "by_group"), [(Sized([(3, 0), (3, 0)]), False), (Paths([3, 3]), True)])
def test_field_defaults_are_the_originals(dataset, by_group):
    defaults = {
        "frozen": ("node", False),
        "weight": ("system", 2.5),
        "push": ("atoms", lambda rows, device: torch.arange(3.0 * rows, device=device).view(rows, 3)),
        "item": ("system", 9),
    }
    ours, theirs = (
        build(dataset, max_atoms=99, by_group=by_group, field_defaults=defaults).build_initial_batch()
        for build in (SizeAwareSampler, Original)
    )
    for field in (*defaults, "system_id", "status", *["group_id", "group_idx"] * by_group):
        torch.testing.assert_close(ours[field], theirs[field])


@pytest.mark.parametrize("build", [SizeAwareSampler, Original])
def test_wrong_groups_and_levels_raise_what_the_original_does(build):
    with pytest.raises(TypeError, match="Batch"):
        build(Sized([(3, 0)]), max_atoms=9, by_group=True).build_initial_batch()
    with pytest.raises(ValueError, match="level"):
        build(Sized([(3, 0)]), max_atoms=9, field_defaults={"a": ("bond", 0)}).build_initial_batch()


def test_the_initial_batch_is_stamped_and_within_the_budgets():
    sampler = SizeAwareSampler(Sized([(3, 5)] * 9), 10, 100, 4)
    batch = sampler.build_initial_batch()
    assert batch.system_id.tolist() == [[0], [1], [2]]
    assert batch.status.tolist() == [[0]] * 3
    assert batch.fmax.tolist() == [[float("inf")]] * 3
    assert sampler.request_replacement(3, 5).system_id.tolist() == [[3]]
    assert (len(sampler), list(sampler), sampler.exhausted) == (5, [4, 5, 6, 7, 8], False)


def test_mixed_requests_serve_each_system_once():
    sampler, one = SizeAwareSampler(Sized([(1, 1)] * 3), 10, 10, 3), torch.tensor([1])
    served = [*sampler.request_replacements(one, one), sampler.request_replacement(1, 1)]
    assert items([*served, *sampler.request_replacements(one.repeat(2), one.repeat(2))]) == [0, 1, 2, None]
    with pytest.raises(RuntimeError, match="Cannot build initial batch"):
        sampler.build_initial_batch()


@pytest.mark.parametrize("shuffle", [False, True])
def test_any_mix_of_requests_keeps_its_limits_and_misses_no_fit(shuffle):
    rng = random.Random(0)
    sizes = [(rng.randint(1, 30), rng.randint(0, 90)) for _ in range(700)]
    sampler, waiting = SizeAwareSampler(Sized(sizes), 60, 200, 8, shuffle=shuffle), set(range(700))
    while not sampler.exhausted:
        atoms, edges, count = rng.randint(-1, 40), rng.randint(-1, 120), rng.randint(0, 4)
        if rng.random() < 0.5:
            served = items(sampler.request_replacements_budget(atoms, edges, count))
            assert len(served) <= count
        else:
            served = [item for item in items([sampler.request_replacement(atoms, edges)]) if item is not None]
            assert served or not any(sizes[item][0] <= atoms and sizes[item][1] <= edges for item in waiting)
        assert not served or sum(sizes[item][0] for item in served) <= atoms
        assert not served or sum(sizes[item][1] for item in served) <= edges
        for item in served:
            waiting.remove(item)
        assert len(sampler) == len(waiting)
    assert not waiting


def test_iteration_and_unlimited_requests_are_the_originals():
    dataset = Sized([(atoms, 0) for atoms in (9, 2, 5, 1, 8, 4)])
    ours, theirs = (build(dataset, max_atoms=9, bin_width=4) for build in (SizeAwareSampler, Original))
    assert list(ours) == list(theirs)
    assert sorted(items(ours.request_replacements_budget())) == sorted(
        items(theirs.request_replacements_budget())
    )


def test_a_failed_load_loses_no_system():
    dataset = Sized([(1, 0)] * 3)
    sampler = SizeAwareSampler(dataset, max_atoms=2)
    dataset.sizes = dataset.sizes[:1]
    with pytest.raises(IndexError):
        sampler.request_replacements_budget(2)
    dataset.sizes *= 3
    assert sorted(items(sampler.request_replacements_budget(3))) == [0, 1, 2]


@pytest.mark.parametrize("fraction", [0.8, 0.5])
def test_a_gpus_memory_caps_the_atoms_as_in_the_original(monkeypatch, fraction):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=10_000))
    ours, theirs = (
        build(Sized([(1, 0)] * 30), max_atoms=25, max_gpu_memory_fraction=fraction)
        for build in (SizeAwareSampler, Original)
    )
    assert (
        ours.build_initial_batch().num_nodes == theirs.build_initial_batch().num_nodes == ours.max_atoms < 25
    )


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, ValueError),
        ({"max_atoms": 2}, RuntimeError),
        ({"max_atoms": 3, "max_edges": 4}, RuntimeError),
        ({"max_batch_size": 0}, ValueError),
        ({"max_atoms": 3, "bin_width": 0}, ValueError),
        ({"max_atoms": 3, "max_gpu_memory_fraction": 0}, ValueError),
        ({"max_atoms": 3, "dataset": [1]}, TypeError),
    ],
)
@pytest.mark.parametrize("build", [SizeAwareSampler, Original])
def test_bad_arguments_raise_what_the_original_does(build, options, error):
    with pytest.raises(error):
        build(**{"dataset": Sized([(3, 5)])} | options)
