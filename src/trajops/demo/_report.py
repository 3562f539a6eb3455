"""The demo's table, its JSON report and its picture."""

import io
import json
import tempfile
import warnings
from pathlib import Path

import torch

import trajops
from trajops import plot
from trajops._runtime.terminal import printable
from trajops.demo._tour import BAND, GAMMA, Outcome

_MOST_ROWS, _ALIGNED_FRAMES = 40, 120


def prepare_folder(folder: Path) -> None:
    """Make the folder, and make sure that it takes files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(f"{folder}: cannot write a report there ({error.strerror})") from None


def report(outcome: Outcome, folder: Path) -> None:
    columns = outcome.library.names, outcome.library.lengths.tolist(), outcome.before, outcome.after
    rows = list(zip(*columns, strict=True))
    _print_table(rows)
    clips = [{"name": name, "before": before, "after": after} for name, _, before, after in rows]
    picture = _draw(outcome)
    (folder / "report.json").write_text(json.dumps({"clips": clips}, indent=2) + "\n")
    (folder / "demo.png").write_bytes(picture)
    print("\n" + printable(f"Wrote {folder / 'report.json'} and {folder / 'demo.png'}"))


def _print_table(rows: list[tuple[str, int, float, float]]) -> None:
    shown = [(printable(row[0]), *row[1:]) for row in rows[:_MOST_ROWS]]
    width = max(len("clip"), *(len(row[0]) for row in shown))
    print("\nSoft-DTW divergence from the reference, before and after training\n")
    print(f"{'clip':<{width}}  {'frames':>7}  {'before':>10}  {'after':>10}  {'left':>8}")
    for name, frames, before, after in shown:
        left = f"{after / before:.3%}" if before > 0 else "-"
        print(f"{name:<{width}}  {frames:>7}  {before:>10.2f}  {after:>10.2f}  {left:>8}")
    if len(rows) > len(shown):
        print(f"and {len(rows) - len(shown):,} more, in report.json")


def _draw(outcome: Outcome) -> bytes:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 3.9), layout="constrained")
    learning, starts, aligned = figure.subplots(1, 3, width_ratios=(1, 1.15, 1))
    updates, (errors, failures) = range(1, len(outcome.curve) + 1), torch.tensor(outcome.curve).T
    learning.semilogy(updates, errors, label="tracking error")
    learning.semilogy(
        updates, failures.where(failures > 0, torch.nan), ".", markersize=3, label="share of steps that fail"
    )
    learning.set(title="Learning curve", xlabel="update")
    learning.legend()

    library = outcome.library
    plot.sampling_distribution(outcome.sampler, library.names, starts).set_title("Where the sampler starts")

    # The passage around the sampler's likeliest bin.
    hardest = outcome.sampler.probabilities().argmax()
    clip, middle = int(outcome.sampler.bin_clip[hardest]), int(outcome.sampler.bin_start[hardest])
    played = outcome.played[clip]
    first = max(0, min(middle - _ALIGNED_FRAMES // 2, len(played) - _ALIGNED_FRAMES))
    frames = torch.arange(len(played))[first : first + _ALIGNED_FRAMES]
    reference = library.frames(clip, frames)["pose"]
    plot.alignment(
        trajops.soft_alignment(played[None, frames], reference[None], gamma=10 * GAMMA, band=BAND)[0], aligned
    )
    aligned.set(xlabel="frame of the reference", ylabel="frame played, after training")
    aligned.set_title(
        f"Alignment of {printable(library.names[clip])[-24:]}, from frame {first}", parse_math=False
    )

    picture = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # A clip's name may be in any script.
        figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()
