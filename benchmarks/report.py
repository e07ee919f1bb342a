"""Write a results file into the docs: the README's table, the headline, the chart and every row."""

import argparse
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.results import Record, figure, group, mean_and_worst, ratio

START, END = "<!-- results: written by python -m benchmarks.report -->", "<!-- end of results -->"
CHART = "docs/speed.png"
FAILED = "**minidl failed**"
HELD_OUT = 1601  # the seed that was not seen during tuning, and so gives the headline's means

TITLES = {
    "training": "Training step",
    "training-newer": "Training step, newer networks",
    "inference-32": "Inference, batch 32",
    "inference-1": "Inference, batch 1",
    "inference-newer": "Inference, newer networks",
    "networks": "Drawn networks",
    "networks-newer": "Drawn newer networks",
    "layers": "Drawn layers",
    "elementwise": "Elementwise ops and reductions",
    "ops": "Newer ops, small and large",
    "tiny": "Tiny graphs",
    "epochs": "Whole epochs",
    "command": "The whole command",
    "loading": "Loading a folder",
    "by-hand": "Hand-written loop against fit",
    "threads": "One thread and two",
    "workqueue": "Without OpenMP, against with it",
    "busy": "With one core busy, against idle",
    "cold-start": "Start-up, cold kernel cache",
    "warm-start": "Start-up, warm kernel cache",
    "demo": "Compiling for the demo",
    "memory": "Peak memory",
    "growth": "Memory over 1,000 steps",
}
# These compare minidl with itself.
NOT_IN_HEADLINE = ("by-hand", "threads", "workqueue", "busy", "demo", "growth")
IN_README = (
    *("training", "training-newer", "inference-32", "inference-1", "inference-newer"),
    *("networks", "networks-newer", "memory"),
)


class Line(NamedTuple):
    """A section of the headline."""

    section: str
    title: str
    means: list[float]  # one for each seed, the held-out one first; none if minidl failed a row
    ratios: list[float]  # of every row of every seed


def grouped(results: dict[str, Any]) -> list[list[Record]]:
    groups: dict[Any, list[Record]] = {}
    for record in sorted(results["rows"], key=lambda row: list(TITLES).index(row["section"])):
        groups.setdefault(group(record), []).append(record)
    return list(groups.values())


def title(record: Record, cores: int) -> str:
    parts = [TITLES[record["section"]]]
    if record["seed"] is not None:
        parts.append(f"seed {record['seed']}")
    if record["threads"] != cores:
        parts.append(f"--threads {record['threads']}")
    if record["avx2"]:
        parts.append("held to AVX2")
    if record["device"] != "cpu":
        parts.append(record["device"])
    return ", ".join(parts)


def headline(results: dict[str, Any]) -> list[Line]:
    sections: dict[str, list[list[Record]]] = {}
    for records in grouped(results):
        first, has_ratio = records[0], any(map(ratio, records)) or failed(records)
        if has_ratio and first["section"] not in NOT_IN_HEADLINE and not first["avx2"]:
            name = title(first | {"seed": None}, results["machine"]["cores"])
            sections.setdefault(name, []).append(records)
    lines = []
    for name, seeds in sections.items():
        seeds.sort(key=lambda records: records[0]["seed"] != HELD_OUT)
        rows = [record for records in seeds for record in records]
        means = [found[0] for found in map(mean_and_worst, seeds) if found and not failed(rows)]
        lines.append(Line(rows[0]["section"], name, means, list(filter(None, map(ratio, rows)))))
    return lines


def failed(records: list[Record]) -> bool:
    return any("minidl" in record["failed"] for record in records)


def times(value: float) -> str:
    return f"{value:.2f}x" if value >= 1 else f"**{value:.2f}x**"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] + ["--:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *rows])


def measured_on(machine: dict[str, Any]) -> str:
    vectors = ", ".join(machine["vectors"]).upper()
    return f"Measured on {machine['cores']} cores of {machine['cpu']} ({vectors})"


def readme_table(lines: list[Line]) -> str:
    def cell(line: Line) -> str:
        if not line.means:
            return FAILED
        if line.section == "memory":
            return f"{1 / line.means[0]:.0%} of the leanest's"
        figures = line.means[0], min(line.ratios), max(line.ratios)
        return "{}x ({}x to {}x)".format(*(f"{x:.{1 if x >= 1 else 2}f}" for x in figures))

    lines = [line for line in lines if line.section in IN_README]
    return table([line.title for line in lines], [list(map(cell, lines))])


def headline_table(lines: list[Line]) -> str:
    def cells(line: Line) -> list[str]:
        if not line.means:
            return [line.title, FAILED, "", "", ""]
        mean, *others = line.means
        span = f"{times(min(others))} to {times(max(others))}" if others else ""
        lost = f"{sum(value < 1 for value in line.ratios)} of {len(line.ratios)}"
        return [line.title, times(mean), span, times(min(line.ratios)), lost]

    header = ["Section", "Geometric mean", "Means of other seeds", "Worst row", "Rows lost"]
    return table(header, map(cells, lines))


def section_table(records: list[Record]) -> str:
    names = list(dict.fromkeys(name for r in records for name in [*r["values"], *r["failed"]]))

    def cells(record: Record) -> list[str]:
        shown = dict.fromkeys(record["failed"], "failed")
        shown |= {name: figure(value) for name, value in record["values"].items()}
        found = ratio(record)
        lead = "" if found is None else times(found)
        return [record["name"], *(shown.get(name, "not run") for name in names), lead]

    return table([f"In {records[0]['unit']}", *names, "Ratio"], map(cells, records))


def uncaptured(records: list[Record]) -> list[Record]:
    """The rows that `minidl-plain` took part in, with it in minidl's place."""

    def swapped(entries: dict[str, Any]) -> dict[str, Any]:
        return {name.removesuffix("-plain"): x for name, x in entries.items() if name != "minidl"}

    rows = [r for r in records if "minidl-plain" in r["values"] | r["failed"]]
    return [r | {key: swapped(r[key]) for key in ("values", "failed")} for r in rows]


def every_row(results: dict[str, Any]) -> str:
    summary, tables = [], []
    for records in grouped(results):
        name = title(records[0], results["machine"]["cores"])
        tables += [f"## {name}", section_table(records)]
        if found := mean_and_worst(records):
            summary.append([name, *map(times, found)])
        elif failed(records):
            summary.append([name, FAILED, ""])
        if found := mean_and_worst(uncaptured(records)):
            summary.append([f"{name}, without capture", *map(times, found)])
    return "\n\n".join([table(["Section", "Geometric mean", "Worst row"], summary), *tables])


def pages(results: dict[str, Any], root: Path) -> dict[Path, str]:
    """Each page as it should be, with these results between its two markers."""
    lines, machine = headline(results), results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    setting = f"{measured_on(machine)}, {machine['system']}, with {versions}."
    parts = {
        root / "README.md": f"{readme_table(lines)}\n\n{measured_on(machine)}.",
        root / "docs/speed.md": f"{headline_table(lines)}\n\n{measured_on(machine)}.",
        root / "docs/speed-results.md": f"{setting}\n\n{every_row(results)}",
    }
    for page, part in parts.items():
        text = page.read_text("utf-8")
        if START not in text or END not in text:
            raise ValueError(f"{page} lacks the lines {START} and {END}")
        parts[page] = (
            f"{text.partition(START)[0]}{START}\n\n{part}\n\n{END}{text.partition(END)[2]}"
        )
    return parts


def chart(lines: list[Line], path: Path) -> None:
    from matplotlib.figure import Figure

    canvas = Figure(figsize=(7.5, 0.6 + 0.2 * len(lines)), layout="constrained")
    plot = canvas.subplots()
    for place, line in enumerate(lines):
        colours = ["#2a78b5" if value >= 1 else "#d1603d" for value in line.ratios]
        plot.scatter(line.ratios, [place] * len(colours), s=24, c=colours, alpha=0.6, linewidths=0)
        plot.plot(line.means[:1], [place] * bool(line.means), "k|", markersize=11, mew=1.5)
    plot.axvline(1, color="grey", linewidth=0.8, zorder=0)
    plot.set_xscale("log", base=2)
    plot.xaxis.set_major_formatter("{x:g}x")
    plot.set_xlabel("A dot for each row of every seed, and a bar at the table's mean", size=9)
    plot.set_yticks(range(len(lines)), [line.title for line in lines])
    plot.invert_yaxis()
    plot.grid(axis="y", color="#eeeeee")
    plot.set_axisbelow(True)
    plot.tick_params(labelsize=9)
    plot.spines[["top", "right"]].set_visible(False)
    # The description lets a test tell whether the picture is up to date.
    canvas.savefig(path, dpi=110, metadata={"Description": headline_table(lines)})


def rewrite(results_file: Path, root: Path) -> None:
    results = json.loads(results_file.read_text())
    lines, texts = headline(results), pages(results, root)
    if not lines:
        raise ValueError(f"nothing to report: {results_file} has no headline row with a ratio")
    chart(lines, root / CHART)
    for page, text in texts.items():
        page.write_text(text, "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, nargs="?", default=Path("docs/speed.json"))
    parser.add_argument("--root", type=Path, default=Path(), help="the checkout to write into")
    args = parser.parse_args()
    try:
        rewrite(args.results, args.root)
    except (ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
