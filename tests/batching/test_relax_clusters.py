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


def test_an_interrupted_run_resumes_to_the_same_results(tmp_path, monkeypatch):
    starts, loaded = example.make_starts(16), []
    expected, _ = example.relax_in_flight(starts)

    def load(positions, *stage, real=example.first_state):
        loaded.append(positions)
        if len(loaded) == 25:
            raise KeyboardInterrupt
        return real(positions, *stage)

    monkeypatch.setattr(example, "first_state", load)
    with pytest.raises(KeyboardInterrupt):
        example.relax_in_flight(starts, tmp_path / "run.pt", save_every=0)
    results, _ = example.relax_in_flight(starts, tmp_path / "run.pt")
    assert results == {item: pytest.approx(result) for item, result in expected.items()}
    assert len(loaded) - 25 < 16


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
