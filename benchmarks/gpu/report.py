"""Turns the jobs' records into Markdown. What needs attention comes last, where a log's tail shows it."""

from collections import defaultdict

from benchmarks.gpu.measure import COMPILED, OURS, PORTABLE
from benchmarks.harness import duration
from benchmarks.publish import table_lines

NOT_A_GPU = "**A rehearsal in Triton's interpreter, at tiny sizes. No GPU ran it, and nothing was timed.**"
LEGEND = """\
Times are of calls made back to back, in float32, with torch's defaults unless a row says TF32: cuDNN and the
time loop of `unroll` use TF32, and nothing else does.
Brackets give a peer's time over that of trajops. The error is against the
portable path in float64, peak memory includes the inputs, and launches are Triton's. The rate is the fewest
bytes that a call must move, over its time in a graph, as a share of a large copy's. It can pass 100% where
the data fits the GPU's cache."""


def _megabytes(count):
    return f"{count / 1e6:,.1f} MB"


def _ratio(times):
    return f"{times:,.{2 if times < 10 else 0}f} x"


# A figure's words, its format, and whether a target for it is an upper bound.
TARGETS = {
    "call": ("a call", duration, True),
    "graph": ("in a graph", duration, True),
    "peak": ("peak memory", _megabytes, True),
    "rate": ("rate", "{:.0%}".format, False),
    "packed cuDNN": ("packed cuDNN over trajops", _ratio, False),
}


class Report:
    def __init__(self, machine, interpreted, families):
        """`families` has the cases of each table."""
        self.machine, self.interpreted, self.families = machine, interpreted, families
        self.found = defaultdict(lambda: defaultdict(dict))  # By case, then by contender.
        self.faults, self.not_reached = [], []

    def add(self, job, record):
        if "who" in record:
            self.found[job.removesuffix(".compiled")][record["who"]] |= record
        if "fault" in record:
            self.faults.append(f"- `{job}`, during {record['during']}: {record['fault']}")
        if record.get("end") == "not reached":
            self.not_reached.append(f"`{job}`")

    def text(self):
        parts = [NOT_A_GPU if self.interpreted else LEGEND, self.machine]
        for family, cases in self.families.items():
            parts += _table(family, [self._row(case) for case in cases if case.name in self.found])
        if not self.interpreted:
            cases = [case for cases in self.families.values() for case in cases]
            parts += _table("Targets for an H100", [row for case in cases for row in self._targets(case)])
        parts += self._checks()
        if self.faults:
            parts += ["## Failed", "\n".join(self.faults)]
        if self.not_reached:
            parts += ["## Not reached or not finished by the deadline", ", ".join(self.not_reached)]
        return "\n\n".join(parts) + "\n"

    def _figures(self, case):
        """Those of trajops, with its ratios. Each compares calls with calls, or graphs with graphs."""
        found = self.found.get(case.name, {})
        ours = dict(found.get(OURS, {}))
        if "call" in ours:
            ours |= {who: theirs["call"] / ours["call"] for who, theirs in found.items() if "call" in theirs}
        if "graph" in ours and "moved" in ours:
            ours["rate"] = ours["moved"] / ours["graph"] / ours["copy_rate"]
        return ours

    def _row(self, case):
        found, ours = self.found[case.name], self._figures(case)
        row = {
            "case": f"`{case.name}`" + f": {case.title}" * (not self.interpreted),
            OURS: _time(ours, "call"),
            "in a graph": "needs the host" if case.on_host else _time(ours, "graph"),
            "launches": ours.get("launches", ""),
            "error": f"{ours['error']:.0e}" if ours.get("error") else "0" * ("error" in ours),
        }
        for key in () if self.interpreted else ("peak", "rate"):
            words, shown, _ = TARGETS[key]
            row[words] = shown(ours[key]) if key in ours else ""
        for who in sorted(found.keys() - {OURS}, key=lambda who: (who != PORTABLE, who)):
            row[who] = _time(found[who], "call", ours)
        if COMPILED in found:
            row["compiled, in a graph"] = _time(found[COMPILED], "graph", ours)
        return row

    def _targets(self, case):
        ours = self._figures(case)
        for key, target in (case.targets or {}).items():
            words, shown, upper = TARGETS[key]
            if key not in ours:
                verdict = "not measured"
            else:
                verdict = "met" if (ours[key] <= target if upper else ours[key] >= target) else "missed"
            yield {
                "case": f"`{case.name}`",
                "figure": words,
                "measured": shown(ours[key]) if key in ours else "",
                "target": f"{'at most' if upper else 'at least'} {shown(target)}",
                "": verdict,
            }

    def _checks(self):
        groups = {"A kernel passed": [], "Passed with no kernel": []}
        for name, found in self.found.items():
            if name.startswith("check.") and "fault" not in found[OURS]:
                error, no_kernel, _ = found[OURS]["verdict"].partition(" (no kernel)")
                group = groups["Passed with no kernel" if no_kernel else "A kernel passed"]
                group.append(f"{name.removeprefix('check.')} {error}")
        lines = [f"- {words}: {', '.join(ops)}" for words, ops in groups.items() if ops]
        return ["## `trajops check`, with each op's error", "\n".join(lines)] if lines else []


def _time(found, key, ours=()):
    if key in found:
        return duration(found[key]) + (f" ({_ratio(found[key] / ours[key])})" if key in ours else "")
    if "fault" in found:
        return "FAILED"
    if "unchecked" in found:
        return "ran"
    return "agrees" if ("error" if key == "call" else "replayed") in found else ""


def _table(title, rows):
    header = list(dict.fromkeys(column for row in rows for column in row))
    lines = table_lines(header, ([row.get(column, "") for column in header] for row in rows))
    return [f"## {title}", "\n".join(lines)] if rows else []
