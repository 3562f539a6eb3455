"""`BudgetTrainer`: Hugging Face's `Trainer`, on sequences packed into one row under a budget of tokens."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trajops import BudgetLoader, collate_packed
from trajops._runtime.checks import TensorLike, as_tensor, describe
from trajops._runtime.optional import require
from trajops.interop.accelerate import prepare

transformers: Any = require("transformers", "transformers", __name__)

__all__ = ["BudgetTrainer"]

_IGNORED = -100  # The label that has no loss.


class BudgetTrainer(transformers.Trainer):
    """Trains a causal language model on batches of up to `budget` tokens, with no padding.

    The loss equals that of the same sequences padded. Sequences never attend to each other: a model that
    would let them is refused before the first step. Evaluation takes padded batches, as in `Trainer`.

    An item is a dict with `input_ids`, and optionally `labels`, which default to those. A `data_collator` is
    given one item at a time, and its results are packed.

    Args:
        arguments, keywords: those of `Trainer`. `per_device_train_batch_size` is not used.
        budget: the most tokens in a batch on one device.
        sizes: each item's tokens. By default they are counted, in one pass over `train_dataset`.
    """

    def __init__(
        self, *arguments: Any, budget: int, sizes: TensorLike | None = None, **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        if (arguments[2] if len(arguments) > 2 else keywords.get("data_collator")) is None:
            self.data_collator = _pad
        self._budget, self._sizes, self._is_checked = budget, sizes, False
        self.add_callback(_Resuming)

    def get_train_dataloader(self) -> BudgetLoader:
        dataset, args = self.train_dataset, self.args
        if dataset is None or isinstance(dataset, torch.utils.data.IterableDataset):
            raise TypeError(f"train_dataset must take an index and have a length, got {describe(dataset)}")
        if self._sizes is None:
            self._sizes = [_tokens_in(dataset[item]) for item in range(len(dataset))]
        loader = BudgetLoader(
            dataset,
            self._sizes,
            self._budget,
            drop_last=args.dataloader_drop_last,
            seed=args.seed if args.data_seed is None else args.data_seed,
            collate_fn=partial(
                _pack, self._get_collator_with_removed_columns(self.data_collator, "training")
            ),
            num_workers=args.dataloader_num_workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=getattr(args, "dataloader_multiprocessing_context", None),
        )
        return prepare(self.accelerator, loader)

    def training_step(self, model: Any, inputs: dict[str, Any], *arguments: Any, **keywords: Any) -> Any:
        if not self._is_checked:
            _check_kept_apart(model, self.model.get_input_embeddings().num_embeddings, self.args.device)
            self._is_checked = True
        # With a cache, a model does not look for sequences in `position_ids`.
        return super().training_step(model, {**inputs, "use_cache": False}, *arguments, **keywords)


class _Resuming(transformers.TrainerCallback):
    """`Trainer` finds its place from its count of steps, so a checkpoint fits only the same batches."""

    def on_train_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        first = train_dataloader.state_dict()
        own = first["built_for"] | {name: first[name] for name in ("world_size", "plan")}
        own["gradient_accumulation_steps"] = args.gradient_accumulation_steps
        saved = state.stateful_callbacks.get("BudgetLoader", own)
        for name in () if args.ignore_data_skip else own:
            if saved.get(name) != own[name]:
                raise ValueError(
                    f"the checkpoint was saved with {name} = {saved.get(name)}, and this run has "
                    f"{own[name]}, so Trainer would skip some items and repeat others. Resume as before, "
                    "or pass ignore_data_skip=True to begin an epoch afresh"
                )
        state.stateful_callbacks["BudgetLoader"] = own

    def on_epoch_begin(self, args: Any, state: Any, control: Any, train_dataloader: Any, **_: Any) -> None:
        steps = -(-len(train_dataloader) // args.gradient_accumulation_steps)
        train_dataloader.set_epoch(state.global_step // max(steps, 1))


def _tokens_in(item: object) -> int:
    if not isinstance(item, Mapping) or "input_ids" not in item:
        raise TypeError(f"train_dataset must hold dicts with input_ids, got {describe(item)}")
    return (
        int(as_tensor("attention_mask", item["attention_mask"]).count_nonzero())
        if "attention_mask" in item
        else len(item["input_ids"])
    )


def _pad(items: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
    columns = {name: [as_tensor(name, item[name]) for item in items] for name in items[0]}
    masks = columns.setdefault("attention_mask", [torch.ones_like(ids) for ids in columns["input_ids"]])
    if "labels" not in columns:
        columns["labels"] = [
            ids.long().masked_fill(mask == 0, _IGNORED)
            for ids, mask in zip(columns["input_ids"], masks, strict=True)
        ]
    return {
        name: pad_sequence(column, batch_first=True, padding_value=_IGNORED if name == "labels" else 0)
        for name, column in columns.items()
    }


def _pack(collate: Callable[[list[Any]], Any], items: list[Any]) -> dict[str, Tensor]:
    """One row for each field, with `position_ids` that begin anew at each sequence."""
    columns: dict[str, list[Tensor]] = {}
    for item in items:
        fields = dict(collate([item]))
        tokens = fields["input_ids"]
        kept = fields.pop("attention_mask", torch.ones_like(tokens)) != 0
        for name, values in ({"labels": tokens} | fields).items():
            if not isinstance(values, Tensor) or values.shape[:2] != tokens.shape:
                raise ValueError(
                    f"{name} must have a value for each token to be packed, got {describe(values)}"
                )
            columns.setdefault(name, []).append(values[kept])
    positions = collate_packed(columns["input_ids"]).position_ids
    row = {name: torch.cat(column) for name, column in columns.items()} | {"position_ids": positions}
    # No sequence may predict the first token of the next.
    row["labels"] = row["labels"].long().masked_fill(positions == 0, _IGNORED)
    return {name: values[None] for name, values in row.items()}


@torch.no_grad()
def _check_kept_apart(model: Any, vocabulary: int, device: torch.device) -> None:
    """Change the first of two sequences. The second must notice far less than if both were one sequence."""
    tokens = torch.arange(1, 17, device=device).view(2, 1, 8) * 7 % vocabulary
    tokens[1, :, 4:] = tokens[0, :, 4:]
    steps, was_training = torch.arange(8, device=device)[None], model.training
    model.eval()

    def change(positions: Tensor) -> Tensor:
        first, second = (
            model(input_ids=row, position_ids=positions, use_cache=False).logits for row in tokens
        )
        return (first - second)[:, 4:].float().abs().mean()

    packed, joined = change(steps % 4), change(steps)
    model.train(was_training)
    if packed > 0.25 * joined:
        raise ValueError(
            "model must keep packed sequences apart by their position_ids, but one changes the logits of "
            "the next. Use Trainer, with padded batches"
        )
