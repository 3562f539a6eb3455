import pytest
import torch
from accelerate.state import AcceleratorState
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    BloomConfig,
    BloomForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    Trainer,
    TrainingArguments,
)

from tests.test_docs import TRAINERS, run_page
from tests_interop.budgets import BUDGET, EPOCHS, SIZES, WORKERS, planned
from tests_interop.two_ranks import on_two_ranks
from trajops import BudgetLoader
from trajops.interop.transformers import BudgetTrainer

# An item's first token is its id. Every third has labels only for its second half.
TOKENS = [[item] + [(item * k) % 50 for k in range(1, size)] for item, size in enumerate(SIZES)]
DATASET = [
    {
        "input_ids": ids,
        "labels": [-100 if item % 3 == 0 and k < len(ids) / 2 else id for k, id in enumerate(ids)],
    }
    for item, ids in enumerate(TOKENS)
]


@pytest.fixture(autouse=True)
def _no_accelerator_outlives_its_test():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def pad(items):
    tokens, labels = (
        pad_sequence([torch.tensor(item[name]) for item in items], batch_first=True, padding_value=-100)
        for name in ("input_ids", "labels")
    )
    return {"input_ids": tokens.clamp(min=0), "attention_mask": (tokens >= 0).long(), "labels": labels}


class Padded(Trainer):
    def get_train_dataloader(self):
        return BudgetLoader(self.train_dataset, SIZES, BUDGET, collate_fn=pad)


def train(folder, kind=BudgetTrainer, resume=None, model=None, dataset=DATASET, workers=(), **options):
    """Each step's loss, each batch's items, and the loss in the last evaluation."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, batches = (
        model or LlamaForCausalLM(LlamaConfig(vocab_size=120, initializer_range=0.3, **sizes)),
        [],
    )
    options = {"num_train_epochs": EPOCHS, "logging_steps": 1, "save_steps": 1, "data_seed": 0} | options
    options |= {f"dataloader_{name}": value for name, value in dict(workers).items()}
    fixed = {
        "learning_rate": 0.01,
        "use_cpu": True,
        "use_cache": True,
        "disable_tqdm": True,
        "eval_strategy": "epoch",
    }
    arguments = TrainingArguments(folder, per_device_eval_batch_size=4, **fixed, **options)
    own = {"budget": BUDGET} if kind is BudgetTrainer else {"data_collator": pad}

    class Recording(kind):
        def training_step(self, model, inputs, *rest):
            tokens = inputs["input_ids"]
            batches.append(
                (tokens[inputs["position_ids"] == 0] if "position_ids" in inputs else tokens[:, 0]).tolist()
            )
            return super().training_step(model, inputs, *rest)

    trainer = Recording(model, arguments, train_dataset=dataset, eval_dataset=dataset[:8], **own)
    trainer.train(resume_from_checkpoint=resume and str(folder / f"checkpoint-{resume}"))
    losses, evaluations = (
        [entry[name] for entry in trainer.state.log_history if name in entry]
        for name in ("loss", "eval_loss")
    )
    return losses, batches, evaluations[-1]


def stopped_and_resumed(folder, kind, workers, accumulation):
    options = {"workers": workers, "gradient_accumulation_steps": accumulation}
    losses, batches, evaluation = train(folder, kind, **options)
    steps = len(losses) // EPOCHS
    for stop in steps + 1, 2 * steps:
        done = stop // steps * len(batches) // EPOCHS + stop % steps * accumulation
        resumed = train(folder, kind, stop, save_strategy="no", **options)
        assert resumed == (pytest.approx(losses), batches[done:], pytest.approx(evaluation))
    return losses, batches, evaluation


def packed_and_padded(folder, workers=WORKERS[2], accumulation=2):
    packed = stopped_and_resumed(folder / "packed", BudgetTrainer, workers, accumulation)
    padded = stopped_and_resumed(folder / "padded", Padded, {}, accumulation)
    assert packed == (pytest.approx(padded[0], rel=1e-4), padded[1], pytest.approx(padded[2], rel=1e-4))
    return packed[1]


@pytest.mark.parametrize(
    ("workers", "accumulation"), [(WORKERS[0], 1), (WORKERS[1], 3)], ids=["plain", "workers"]
)
def test_the_loss_is_that_of_padded_batches_and_a_run_resumes(tmp_path, workers, accumulation):
    assert packed_and_padded(tmp_path, workers, accumulation) == [batch for _, batch in planned()]


def test_two_ranks_and_a_change_of_their_number(tmp_path):
    results = on_two_ranks(packed_and_padded, tmp_path)
    assert results == [[batch for _, batch in planned(rank, 2)] for rank in range(2)]
    with pytest.raises(ValueError, match="saved with world_size = 2, and this run has 1"):
        train(tmp_path / "packed", resume=3, gradient_accumulation_steps=2)


def test_labels_default_to_the_tokens_and_padding_is_dropped(tmp_path):
    forms = (
        [{"input_ids": ids, "labels": ids} for ids in TOKENS],
        [{"input_ids": torch.tensor(ids), "text": "unused"} for ids in TOKENS],
        [{"input_ids": [*ids, 0, 0], "attention_mask": [1] * len(ids) + [0, 0]} for ids in TOKENS],
    )
    first, *others = (train(tmp_path, dataset=form, max_steps=3, save_strategy="no") for form in forms)
    assert others == [(pytest.approx(first[0]), first[1], pytest.approx(first[2]))] * 2


def test_a_model_that_ignores_position_ids_is_refused(tmp_path):
    model = BloomForCausalLM(BloomConfig(vocab_size=120, hidden_size=8, n_layer=1, n_head=2))
    with pytest.raises(ValueError, match="keep packed sequences apart"):
        train(tmp_path, model=model)


def test_the_manual(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_page(TRAINERS)["trainer"].state.global_step > 0
