"""Writes a run's results into the manual.

A page asks for a table with `<!-- benchmarks: NAME, TITLE -->` and `<!-- end -->`, where the title may be cut
short. A name alone asks for a summary of `summaries`, or for the GPU's report.
"""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "out" / "bench"
MARKED = re.compile(r"(<!-- benchmarks: (.+?) -->\n).*?(<!-- end -->)", re.DOTALL)
# Each headline in plain words.
WHOLE_JOBS = {
    "RecurrentPPO, 8 environments": "An iteration of recurrent PPO: 8 CartPoles, 128 steps, an LSTM of 64",
    "RSL-RL, GRU": "The same with 256 environments, 24 steps and a GRU of 256",
    "DQN, pixels": "A step of DQN from pixels: 16 environments, a batch of 32",
    "DQN, vectors": "The same from 48 floats, with a batch of 256",
    "padded batches": "An epoch's padded batches of 100,000 utterances",
    "classification": "Classify 500 series of 256 frames by their nearest of 500",
}
README_JOBS = {work: job for work, job in WHOLE_JOBS.items() if not job.startswith("The same")} | {
    "GRU with resets, T 128, B 8": "A GRU across episode ends and its gradient: 8 environments, 128 steps",
    "frame stacks, 84 x 84 images": "Stack each step's last 4 images",
    "soft-DTW, B 128, N 100, D 2": "Soft-DTW and its gradient: 128 pairs of 100 frames",
    "search in 10^6 frames": "Find a pattern in a million frames",
    "sampler step, 10,000 bins": "Restart 4,096 motion trackers where they fail most",
}


def table_lines(header, rows):
    """A Markdown table, line by line as `rows` yields them."""
    yield f"| {' | '.join(header)} |"
    yield f"|{'---|' * len(header)}"
    yield from (f"| {' | '.join(map(str, row))} |" for row in rows)


def pages():
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def fill(blocks):
    """Replaces each marked block whose label is a key of `blocks`."""

    def filled(found):
        return f"{found[1]}\n{blocks[found[2]].strip()}\n\n{found[3]}" if found[2] in blocks else found[0]

    for page in pages():
        page.write_text(MARKED.sub(filled, page.read_text("utf-8")), "utf-8")


def publish_gpu(report):
    fill({"gpu": re.sub(r"^## (.*)$", r"**\1**", report, flags=re.MULTILINE)})


def publish():
    """All tables or none, so that the manual's one line about the machine is true. Returns what is wrong."""
    outputs = {path.stem: path.read_text("utf-8") for path in sorted(RESULTS.glob("*.md"))}
    gpu = outputs.pop("gpu", "")
    labels = {found[2] for page in pages() for found in MARKED.finditer(page.read_text("utf-8"))} - {"gpu"}
    try:
        blocks = summaries(outputs)
        blocks |= {label: table_of(label, outputs) for label in sorted(labels - blocks.keys())}
    except LookupError as error:
        return f"nothing was published, as {RESULTS} lacks {error}"
    fill(blocks)
    if gpu:
        publish_gpu(gpu)
    return 0


def table_of(label, outputs):
    name, title = label.split(", ", 1)
    found = re.search(rf"^## ({re.escape(title)}.*)\n\n((?:\|.*\n)+)", outputs[name], re.MULTILINE)
    if not found:
        raise LookupError(f"the table {label!r}")
    return f"**{found[1]}**\n\n{found[2]}"


def summaries(outputs):
    lines = (line for name in outputs for line in (RESULTS / f"{name}.jsonl").read_text().splitlines())
    results = {row["work"]: row for row in map(json.loads, lines)}

    def jobs(words):
        rows = ((job, results[work]) for work, job in words.items())
        cells = ((job, r["peer"], r["theirs"], r["ours"], f"{rounded(r['ratio'])} x") for job, r in rows)
        return table_lines(("job", "beside", "its time", "trajops", "speed"), cells)

    worst = min(results, key=lambda work: results[work]["ratio"])
    shares = [
        (work, f"{rounded(100 * r['share'])}%", r["limit"]) for work, r in results.items() if "share" in r
    ]
    tables = {
        "whole jobs": jobs(WHOLE_JOBS),
        "headlines": jobs(README_JOBS | {worst: f"**The worst loss:** {worst}"}),
        "limits": table_lines(("work", "share", "the limit"), shares),
    }
    return {label: "\n".join(lines) for label, lines in tables.items()} | machine_of(outputs)


def rounded(number):
    return f"{number:#.2g}" if number < 9.95 else f"{float(f'{number:.2g}'):g}"


def machine_of(outputs):
    """From the lines of `print_machine`."""
    pattern = re.compile(
        r"^(.*), \d+ threads; (Python \S+, trajops \S+, torch \S+, numba [^,\n]+)(.*)", re.MULTILINE
    )
    found = [match.groups() for text in outputs.values() for match in pattern.finditer(text)]
    machines = {f"{processor}; {versions}" for processor, versions, _ in found}
    if len(machines) != 1:
        raise LookupError(f"a run on one machine: it has {sorted(machines)}")
    peers = sorted({peer for *_, peers in found for peer in peers.split(", ") if peer})
    return {"machine": f"{machines.pop()}.", "peers": f"{', '.join(peers)}."}
