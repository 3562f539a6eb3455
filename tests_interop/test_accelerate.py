from types import SimpleNamespace

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

from tests.batching.test_epochs import SIZES, sampler_of, stopped_after
from tests.batching.test_sampler import epoch_of
from tests.oracles.batching import check_batches
from tests_interop.two_ranks import on_two_ranks
from trajops.interop.accelerate import prepare


def loader_of(sampler, **options):
    return DataLoader(range(200), batch_sampler=sampler, **options)


def epochs(loader, count=3):
    found = [[batch.tolist() for batch in loader] for _ in range(count)]
    assert len(loader) == len(found[-1])
    return found


def distributed(_):
    early = sampler_of()
    accelerator = Accelerator(cpu=True)
    placed = sampler_of(rank=accelerator.process_index, world_size=2)
    found = {
        "plain": epochs(accelerator.prepare(loader_of(sampler_of()))),
        "built early": epochs(accelerator.prepare(loader_of(early))),
        "given a rank": epochs(accelerator.prepare(loader_of(placed))),
        "workers": epochs(
            accelerator.prepare(loader_of(sampler_of(), num_workers=1, multiprocessing_context="fork"))
        ),
        "interop": epochs(prepare(accelerator, loader_of(sampler_of()))),
    }
    resumed = epochs(prepare(accelerator, loader_of(stopped_after(10, epoch=1)[0])), 2)
    loader = accelerator.prepare(loader_of(sampler_of()))
    gathered = torch.cat([accelerator.gather_for_metrics(batch[:1]) for batch in loader])

    with pytest.raises(ValueError, match="world_size = 1 for 2 processes"):
        prepare(accelerator, loader_of(sampler_of(rank=0, world_size=1)))

    dispatcher = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(dispatch_batches=True))
    with pytest.warns(UserWarning, match="set dispatch_batches=False"):
        len(dispatcher.prepare(loader_of(sampler_of())))
    return found, resumed, len(gathered)


def test_two_ranks_share_every_epoch(tmp_path):
    results = on_two_ranks(distributed, tmp_path)
    for rank, (found, resumed, gathered) in enumerate(results):
        expected = [epoch_of([sampler_of(rank=rank, world_size=2)], epoch)[0] for epoch in range(3)]
        assert found == dict.fromkeys(found, expected)
        assert resumed == [expected[1][10:], expected[2]]
        assert gathered == 2 * len(expected[0])
    for first, second in zip(*(found["plain"] for found, _, _ in results), strict=True):
        assert len(first) == len(second)
        check_batches(first + second, SIZES, [100, 100])


def test_one_process_reshuffles_and_resumes():
    expected = [epoch_of([sampler_of()], epoch)[0] for epoch in range(4)]
    accelerator = Accelerator(cpu=True)
    assert epochs(accelerator.prepare(loader_of(sampler_of()))) == expected[:3]
    assert epochs(prepare(accelerator, loader_of(stopped_after(10)[0])), 2) == [expected[2][10:], expected[3]]


@pytest.mark.filterwarnings("error:len.sampler.")
def test_a_start_holds_and_an_earlier_pass_does_not():
    accelerator, started, used = Accelerator(cpu=True), sampler_of(), sampler_of()
    whole = epoch_of([used], 3)[0]
    started.set_epoch(3, start=5)
    loader = prepare(accelerator, loader_of(started))
    assert len(loader) == len(whole) - 5
    assert epochs(loader, 2)[0] == whole[5:]
    assert epochs(prepare(accelerator, loader_of(used)), 1) == [whole]


def test_what_would_ignore_the_budgets_is_refused():
    with pytest.raises(TypeError, match="must be a BudgetBatchSampler"):
        prepare(Accelerator(cpu=True), DataLoader(range(5)))
    with pytest.raises(ValueError, match="neither split_batches nor dispatch_batches"):
        prepare(SimpleNamespace(split_batches=True), loader_of(sampler_of()))
