"""Datasets and a relaxation for nvalchemi-toolkit, shared by its test and its benchmark."""

import torch
from nvalchemi.data import AtomicData, Batch
from nvalchemi.dynamics import ConvergenceHook, DynamicsStage, FusedStage, HostMemory
from nvalchemi.dynamics.mep import NEB
from nvalchemi.dynamics.optimizers import FIRE2
from nvalchemi.hooks import NeighborListHook
from nvalchemi.models.lj import LennardJonesModelWrapper


def system(positions, item):
    data = AtomicData(
        positions=positions.clone(),
        atomic_numbers=torch.full([len(positions)], 18),
        forces=torch.zeros_like(positions),
        energy=positions.new_zeros(1, 1),
    )
    data.add_node_property("velocities", torch.zeros_like(positions))
    data.add_system_property("item", torch.tensor([[item]]))
    return data


class Sized:
    """Systems of given `(atoms, edges)`."""

    def __init__(self, sizes):
        self.sizes = sizes

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, item):
        return system(torch.zeros(self.sizes[item][0], 3), item), {}

    def get_metadata(self, item):
        return self.sizes[item]


class Clusters(Sized):
    def __init__(self, starts):
        super().__init__([(len(start), 0) for start in starts])
        self.starts = starts

    def __getitem__(self, item):
        return system(self.starts[item], item), {}


class Paths(Sized):
    """In each, an atom hops over the edge between two faces of a tetrahedron, in so many images."""

    def __init__(self, images):
        super().__init__([(5 * count, 0) for count in images])

    def __getitem__(self, item):
        corners = 0.3969 * torch.tensor([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]).double()
        images = []
        for share in torch.linspace(0, 1, self.sizes[item][0] // 5).double():
            hopper = -torch.lerp(corners[0], corners[1], share)
            images.append(system(torch.cat([corners, 1.146 * hopper[None] / hopper.norm()]), item))
        path = Batch.from_data_list(images)
        path.set_group_layout(torch.zeros(len(images), dtype=torch.int64))
        return path, {}


def find_paths(sampler, images):
    """The toolkit's nudged elastic band, in flight: all images of the converged paths."""
    model = LennardJonesModelWrapper(epsilon=1.0, sigma=1.0, cutoff=8.0)
    neb, sink = NEB(model=model, optimizer_kwargs={"dt": 0.01, "tmax": 0.03}), HostMemory(capacity=images)
    neb.run(sampler=sampler, sinks=[sink], n_steps=3000)
    return sink.read()


def relax(sampler, steps=5000):
    """The toolkit's FIRE2 and Lennard-Jones model, in flight: the systems relaxed in so many steps."""
    model = LennardJonesModelWrapper(epsilon=1.0, sigma=1.0, cutoff=8.0)
    neighbours = NeighborListHook(model.model_config.neighbor_config, stage=DynamicsStage.BEFORE_COMPUTE)
    fire = FIRE2(model, dt=0.02, tmax=0.03, convergence_hook=ConvergenceHook.from_fmax(1e-3))
    sink = HostMemory(capacity=len(sampler))
    stage = FusedStage([(0, fire)], sampler=sampler, sinks=[sink], hooks=[neighbours])
    stage.run(n_steps=steps)
    return sink.read()
