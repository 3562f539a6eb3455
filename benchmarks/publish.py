"""Writes results into the manual, between `<!-- benchmarks: NAME -->` and `<!-- end -->`."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
HEADLINES = Path(__file__).with_name("headlines.json")
# The README's table: for a headline, the job in plain words, and its function.
JOBS = {
    "GRU with resets, T 128, B 8": ("Train a GRU across episode ends: 8 environments, 128 steps", "unroll"),
    "LSTM with resets, T 128, B 8": ("The same with an LSTM", "unroll"),
    "GRU with resets, T 24, B 4096": ("A GRU on 4,096 environments, 24 steps", "unroll"),
    "frame stacks, 84 x 84 images": ("Stack each step's last 4 images", "stack_frames"),
    "GAE, T 2048, B 64": ("Estimate advantages: 64 environments, 2,048 steps", "gae"),
    "soft-DTW, B 128, N 100, D 2": (
        "Take a time-warping loss and its gradient: 128 pairs of 100 frames",
        "soft_dtw",
    ),
    "DTW, all pairs of 100": ("Compare each of 100 series with every other", "pairwise_dtw"),
    "search in 10^6 frames": ("Find a pattern in a million frames", "dtw_search"),
    "sampler step, 10,000 bins": ("Restart 4,096 motion trackers where they fail most", "MotionSampler"),
    "clip interpolation, window of 1": ("Read their reference poses between frames", "MotionLibrary"),
    "packing 1,000,000 sizes, lognormal": (
        "Pack a million items into batches under a size budget",
        "pack_batches",
    ),
}


def table_lines(header, rows):
    """A Markdown table, line by line as `rows` yields them."""
    yield f"| {' | '.join(header)} |"
    yield f"|{'---|' * len(header)}"
    yield from (f"| {' | '.join(map(str, row))} |" for row in rows)


def publish_tables(name, output):
    text = re.sub(r"^## (.*)$", r"**\1**", output.strip(), flags=re.MULTILINE)
    marked = re.compile(rf"(<!-- benchmarks: {re.escape(name)} -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        updated, count = marked.subn(lambda found: f"{found[1]}\n{text}\n\n{found[2]}", page.read_text())
        if count:
            page.write_text(updated)


def publish_headlines(name, rows):
    """The other benchmarks keep the rows of their last run."""
    stored = (json.loads(HEADLINES.read_text()) if HEADLINES.exists() else {}) | {name: rows}
    HEADLINES.write_text(json.dumps(stored, indent=1, sort_keys=True) + "\n")
    results = {row["work"]: row for family in sorted(stored) for row in stored[family]}
    jobs = [
        (job, f"`{name}`", *_cells(results[work])) for work, (job, name) in JOBS.items() if work in results
    ]
    header = "job", "with", "speed-up", "over", "share of the limit"
    publish_tables("jobs", "\n".join(table_lines(header, jobs)))
    every = [
        (work, row["processor"], row["threads"], *_cells(row), row["limit"]) for work, row in results.items()
    ]
    header = "work", "processor", "threads", "speed-up", "over", "share of the limit", "which is"
    publish_tables("headlines", "\n".join(table_lines(header, every)))
    _draw([(colour, row) for colour, family in enumerate(sorted(stored)) for row in stored[family]])


def _cells(row):
    ratio, share = (f"{float(f'{number:.2g}'):g}" for number in (row["ratio"], 100 * row["share"]))
    return f"{ratio} x", row["peer"], f"{share}%"


def _draw(rows):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 0.8 + 0.24 * len(rows)), layout="constrained")
    ax = figure.subplots()
    for place, (colour, row) in enumerate(rows):
        ratio = row["ratio"]
        ax.barh(place, ratio - 1, left=1, color=f"C{colour}" if ratio >= 1 else "0.4")
        ax.text(max(ratio, 1) * 1.06, place, f"{ratio:,g} x {row['peer']}", va="center", fontsize=8)
    ratios = [row["ratio"] for _, row in rows]
    ax.set_yticks(range(len(rows)), [row["work"] for _, row in rows], fontsize=8)
    ax.set(xscale="log", xlim=(min(0.8, 0.8 * min(ratios)), 12 * max(ratios)), ylim=(len(rows) - 0.3, -0.7))
    ax.set_xlabel("times as fast as the peer named, in the same run; left of 1 is a loss")
    ax.xaxis.set_major_formatter("{x:,g}")
    ax.axvline(1, color="black", linewidth=0.8)
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "images" / "speed.png", dpi=100)
