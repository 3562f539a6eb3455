import multiprocessing
import os
import signal

import pytest
import torch

import trajops
from examples import relax_clusters as example


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(example, "BUDGET", (256, 5000))


@pytest.mark.slow
def test_energies_and_steps_match_ase():
    ase = pytest.importorskip("ase")
    from ase.calculators.lj import LennardJones
    from ase.optimize import FIRE

    starts = example.make_starts(10)
    results, _ = example.relax_in_flight(starts)
    assert results[0][0] == pytest.approx(-44.326801, abs=1e-6)
    for item, start in enumerate(starts):
        atoms, steps = ase.Atoms(positions=start.numpy()), 0
        for stage in (example.ROUGH, example.EXACT):
            atoms.calc = LennardJones(rc=min(stage["cutoff"], 100))
            fire = FIRE(atoms, dt=example.DT, dtmax=example.DT_MAX, logfile=None)
            assert fire.run(fmax=stage["fmax"])
            steps += fire.nsteps
        assert results[item] == (pytest.approx(atoms.get_potential_energy(), abs=1e-7), steps)


def test_the_neighbour_list_drops_far_pairs():
    starts = example.make_starts(6)
    states = [example.first_state(start, example.ROUGH) for start in starts]
    for state in states:
        state["listed_at"] += 1

    def step(batch):
        example.update_neighbours(batch)
        return [True] * len(batch.ids)

    scheduler = trajops.InflightScheduler(example.sizes_of(starts), example.BUDGET)
    for item, state in trajops.run_inflight(scheduler, states.__getitem__, step):
        near = torch.pdist(starts[item]) < example.ROUGH["cutoff"] + example.SKIN
        assert torch.equal(state["pairs"], states[item]["pairs"][near])


def test_bad_clusters_are_reported_and_the_others_relax_as_they_would(monkeypatch):
    starts = example.make_starts(8)
    expected, _ = example.relax_in_flight(starts)
    starts[3][1] = starts[3][0]
    results, _ = example.relax_in_flight(starts)
    assert results.pop(3) == "FloatingPointError: the forces are not finite"
    assert results == {item: pytest.approx(expected[item]) for item in expected.keys() - {3}}
    monkeypatch.setattr(example, "MAX_STEPS", 3)
    assert example.relax_in_flight(starts[:1])[0][0].startswith("TimeoutError")


def counting_steps(monkeypatch, counts, killed_at=None):
    def step(batch, real=example.fire_step):
        if len(counts) == killed_at:
            os.kill(os.getpid(), signal.SIGKILL)
        counts.append(len(batch.ids))
        return real(batch)

    monkeypatch.setattr(example, "fire_step", step)


@pytest.mark.unix
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_killed_run_resumes_and_repeats_no_step(tmp_path, monkeypatch, threads):
    threads(1)
    starts, whole, rest = example.make_starts(16), [], []
    with monkeypatch.context() as patch:
        counting_steps(patch, whole)
        expected, _ = example.relax_in_flight(starts)
    with monkeypatch.context() as patch:
        counting_steps(patch, [], killed_at=90)
        run = multiprocessing.get_context("fork").Process(
            target=example.relax_in_flight, args=(starts, tmp_path / "run.pt", 0)
        )
        run.start()
        run.join()
    assert run.exitcode == -signal.SIGKILL
    counting_steps(monkeypatch, rest)
    results, _ = example.relax_in_flight(starts, tmp_path / "run.pt")
    assert results == {item: pytest.approx(result) for item, result in expected.items()}
    assert sum(rest) == sum(whole[90:])


@pytest.mark.slow
def test_the_command_compares_both_ways(tmp_path, capsys):
    arguments = ["--clusters", "12", "--checkpoint", str(tmp_path / "a/run.pt")]
    example.main([*arguments, "--plot", str(tmp_path / "run.png")])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines[:3]] == ["In flight", "Icosahedron", "Fixed batches"]
    assert float(lines[3].split()[-1]) < 1e-9
    assert (tmp_path / "run.png").stat().st_size
    example.main(arguments)
    assert "12 of 12 clusters are done" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="from a run with other clusters"):
        example.main([*arguments, "--clusters", "3"])
