"""Time loops in Python: `unroll_cell`, and `unroll` of a module whose hooks or `forward` must run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from trajops._runtime.checks import can_read, check_device, check_float_tensor, describe, from_array
from trajops._runtime.modes import savable
from trajops._runtime.torch_internals import tree_flatten, tree_unflatten
from trajops.episodes.episodes import Episodes, check_episodes, fitted
from trajops.episodes.layout import around_time, check_leading, over_features
from trajops.rollout.recurrent.modules import check_state_parts, state_widths


class _Tree(NamedTuple):
    """Tensors in nested tuples, lists, dicts or other pytrees. A leaf may also be None."""

    leaves: Sequence[Any]
    structure: Any

    def whole(self) -> Any:
        return self.leaves[0] if self.structure is None else tree_unflatten(self.leaves, self.structure)


def unroll_cell(
    cell: Callable[[Any, Any], tuple[Any, Any]],
    x: Any,
    episodes: Episodes,
    state: Any = None,
    *,
    initial: Any = None,
) -> tuple[Any, Any]:
    """Run any recurrent cell over a rollout, with its state reset at the start of every episode::

        state = initial where episodes.starts[t]
        output[t], state = cell(x[t], state)

    `x`, the state and the output may each be a tensor, or tuples, lists and dicts of them. The cell sees and
    returns tensors with the rows, flattened, on axis 0. For torch's own modules, `unroll` is much faster.

    Args:
        cell: called once for each step. The state that it returns must keep its structure and shapes.
        x: `[*episodes.shape, ...]`.
        episodes: the boundaries and the layout.
        state: the state before step 0, `initial` by default. Give at least one of the two.
        initial: the state at a start, with one row. Zero by default.

    Returns:
        The outputs, `[*episodes.shape, ...]`, and the state for the next window, which is `initial` in rows
        whose last step is done.

    >>> running_sum = lambda x, total: (total + x, total + x)
    >>> episodes = Episodes.from_dones([0, 1, 0], time_dim=0)
    >>> unroll_cell(running_sum, torch.ones(3), episodes, initial=torch.tensor([10.0]))
    (tensor([11., 12., 11.]), tensor([11.]))
    """
    if not callable(cell):
        raise TypeError(f"cell must be a function of (x_t, state), got {describe(cell)}")
    inputs = _flatten("x", x)
    tensors = [leaf for leaf in inputs.leaves if leaf is not None]
    if not tensors:
        raise TypeError(f"x must hold a tensor, got {describe(x)}")
    episodes = fitted(episodes, "x", tensors[0])
    shape, axis = episodes.shape, episodes.time_dim
    for tensor in tensors[1:]:
        check_leading("x", tensor, shape)
    outer, steps, inner = around_time(shape, axis)
    rows = outer * inner
    current, at_start = _check_states(state, initial, rows, episodes.device)

    def by_step(tensor: Tensor) -> tuple[Tensor, ...]:
        # Indexing by step would fill a whole gradient with zeros at each step; `unbind` does not.
        return savable(tensor).movedim(axis, 0).reshape(steps, rows, *tensor.shape[len(shape) :]).unbind()

    starts = episodes.starts.movedim(axis, 0).reshape(steps, rows)
    resets = starts.any(1).tolist() if can_read(starts) else [True] * steps
    columns = [[None] * steps if leaf is None else by_step(leaf) for leaf in inputs.leaves]
    outputs: list[_Tree] = []
    for t, leaves in enumerate(zip(*columns, strict=True)):
        if resets[t] or t == 0:  # Step 0 always reads `initial`, so that it always gets a gradient.
            current = _reset(starts[t], at_start, current)
        output, current = _call(cell, _Tree(leaves, inputs.structure), current, rows)
        model = outputs[0] if outputs else _flatten("the output of cell", output)
        output = _check_like("the output of cell", output, rows, model)
        outputs.append(output)
    if steps == 0:  # Only a call can tell the outputs' shapes.
        zeros = [
            None if leaf is None else leaf.new_zeros(rows, *leaf.shape[len(shape) :])
            for leaf in inputs.leaves
        ]
        outputs.append(
            _flatten("the output of cell", _call(cell, _Tree(zeros, inputs.structure), current, rows)[0])
        )

    def in_layout(parts: tuple[Tensor, ...]) -> Tensor:
        features = parts[0].shape[1:]
        whole = torch.stack(parts) if steps else parts[0][:0]
        return (
            whole.reshape(steps, outer, inner, *features)
            .transpose(0, 1)
            .contiguous()
            .view((*shape, *features))
        )

    by_leaf = zip(*(output.leaves for output in outputs), strict=True)
    stacked = [None if parts[0] is None else in_layout(parts) for parts in by_leaf]
    if (last := episodes.last) is not None:
        current = _reset(last.reshape(rows), at_start, current)
    return _Tree(stacked, outputs[0].structure).whole(), current.whole()


def _flatten(name: str, value: Any) -> _Tree:
    if isinstance(value := from_array(value), Tensor):
        return _Tree([value], None)
    leaves, structure = tree_flatten(value)
    leaves = [from_array(leaf) for leaf in leaves]
    for leaf in leaves:
        if leaf is not None and not isinstance(leaf, Tensor):
            raise TypeError(f"{name} must hold only tensors, got {describe(leaf)}")
    return _Tree(leaves, structure)


def _check_like(name: str, value: Any, rows: int, model: _Tree) -> _Tree:
    """`value` with its leaves in the order of `model`, whose structure and shapes it must have."""
    if model.structure is None and isinstance(value, Tensor):  # Each step meets this case twice.
        shape = value.shape
        if shape and shape[0] == rows and shape == model.leaves[0].shape:
            return _Tree([value], None)
    try:
        leaves = [value] if model.structure is None else model.structure.flatten_up_to(value)
    except ValueError as error:
        raise ValueError(f"{name} must have the structure {_shapes(model)}: {error}") from None
    leaves = [from_array(leaf) for leaf in leaves]
    for leaf, like in zip(leaves, model.leaves, strict=True):
        if like is None and leaf is None:
            continue
        if isinstance(leaf, Tensor) and like is not None and leaf.shape == (rows, *like.shape[1:]):
            continue
        if isinstance(leaf, Tensor) and leaf.shape[:1] != (rows,):
            raise ValueError(f"{name} must have {rows} on axis 0, its number of rows, got {describe(leaf)}")
        raise ValueError(f"{name} must have the structure {_shapes(model)}, got {describe(leaf)} in it")
    return _Tree(leaves, model.structure)


def _shapes(tree: _Tree) -> Any:
    shapes = [None if leaf is None else ["rows", *leaf.shape[1:]] for leaf in tree.leaves]
    return _Tree(shapes, tree.structure).whole()


def _category(dtype: torch.dtype) -> int:
    """The order of `torch.can_cast`, which a compiler cannot trace."""
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else int(dtype != torch.bool)


def _check_states(state: Any, initial: Any, rows: int, device: torch.device) -> tuple[_Tree, Sequence[Any]]:
    """The state before step 0, and for each of its leaves the value at a start."""
    if state is None and initial is None:
        raise TypeError("unroll_cell needs state or initial, to know the shape of the cell's state")
    model = _flatten("initial", initial) if state is None else _flatten("state", state)
    if state is not None:
        _check_like("state", state, rows, model)
    at_start: Sequence[Any]
    if initial is None:
        at_start = [None if leaf is None else leaf.new_zeros(()) for leaf in model.leaves]
    else:
        at_start = _check_like("initial", initial, 1, model).leaves
    for leaf in (*model.leaves, *at_start):
        if leaf is not None:
            check_device("the state", leaf, device, "x")
    for start, leaf in zip(at_start, model.leaves, strict=True):
        if leaf is not None and _category(start.dtype) > _category(leaf.dtype):
            raise TypeError(f"initial must fit the dtype of state, {describe(leaf)}, got {describe(start)}")
    if state is None:
        leaves = [None if leaf is None else leaf.expand(rows, *leaf.shape[1:]) for leaf in at_start]
        model = _Tree(leaves, model.structure)
    return model, at_start


def _reset(flags: Tensor, at_start: Sequence[Any], state: _Tree) -> _Tree:
    leaves = [
        None if leaf is None else torch.where(over_features(flags, leaf), start.to(leaf.dtype), leaf)
        for start, leaf in zip(at_start, state.leaves, strict=True)
    ]
    return _Tree(leaves, state.structure)


def _call(cell: Callable[[Any, Any], Any], x: _Tree, state: _Tree, rows: int) -> tuple[Any, _Tree]:
    returned = cell(x.whole(), state.whole())
    if not isinstance(returned, (tuple, list)) or len(returned) != 2:
        raise TypeError(
            f"cell must return a pair (output, state), got {describe(returned)}. If its state is its output, "
            "as with a GRUCell, wrap it in a function that returns that twice"
        )
    return returned[0], _check_like("the state from cell", returned[1], rows, state)


def unroll_by_calls(rnn: Any, x: Tensor, episodes: Episodes, state: Any, initial: Any) -> tuple[Tensor, Any]:
    shape = check_episodes(episodes).shape
    if check_leading("x", check_float_tensor("x", x), shape).ndim != len(shape) + 1:
        raise ValueError(
            f"x must be [*episodes.shape, features], with {list(shape)} in front, got {describe(x)}"
        )
    outer, _, inner = around_time(shape, episodes.time_dim)
    given, at_start = (
        check_state_parts(rnn, "state", state, outer * inner),
        check_state_parts(rnn, "initial", initial, 1),
    )
    is_cell, is_lstm = isinstance(rnn, nn.RNNCellBase), isinstance(rnn, (nn.LSTM, nn.LSTMCell))
    if not is_cell and rnn.bidirectional:
        return _by_segment(rnn, x, episodes), None
    if not (given or at_start):
        at_start = [x.new_zeros(1 if is_cell else rnn.num_layers, 1, width) for width in state_widths(rnn)]

    # `unroll_cell` wants the rows first: each part of the state is `[rows, layers, width]`.
    def rows_first(parts: Any) -> list[Tensor] | None:
        return [part.transpose(0, 1) for part in parts] or None

    def as_module_takes(parts: list[Tensor]) -> Any:
        own = [part[:, 0] if is_cell else part.transpose(0, 1).contiguous() for part in parts]
        return tuple(own) if is_lstm else own[0]

    passed: list[Any] = []

    def step(x_t: Tensor, parts: list[Tensor]) -> tuple[Tensor, Any]:
        passed[:] = [as_module_takes(parts)]
        if is_cell:
            after = rnn(x_t, *passed)
            after = after if is_lstm else [after]
            return after[0], [part.unsqueeze(1) for part in after]
        time_dim = int(rnn.batch_first)
        output, after = rnn(x_t.unsqueeze(time_dim), *passed)
        return output.squeeze(time_dim), rows_first(after if is_lstm else [after])

    # A hook that was written for `rnn(x)` returns only the input, and would reset the state at every step.
    with rnn.register_forward_pre_hook(lambda _, inputs: (*inputs, *passed) if len(inputs) == 1 else None):
        output, final = unroll_cell(step, x, episodes, rows_first(given), initial=rows_first(at_start))
    return output, as_module_takes(final)


def _by_segment(rnn: Any, x: Tensor, episodes: Episodes) -> Tensor:
    """A bidirectional module needs each segment whole."""
    axes, batch_dim = len(episodes.shape), int(not rnn.batch_first)
    by_row = x.movedim(episodes.time_dim, axes - 1)
    segments = [
        segment for segment in by_row.flatten(0, axes - 1).split(episodes.lengths.tolist()) if len(segment)
    ]
    if not segments:
        return x.new_zeros(*episodes.shape, 2 * state_widths(rnn)[0])
    outputs = torch.cat([rnn(segment.unsqueeze(batch_dim))[0].squeeze(batch_dim) for segment in segments])
    return outputs.unflatten(0, by_row.shape[:-1]).movedim(axes - 1, episodes.time_dim).contiguous()
