"""Rewrite the tables and the chart of a docs page from a results file."""

import argparse
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.results import Record, figure, group, mean_and_worst, ratio

START, END = "<!-- results: written by python -m benchmarks.report -->", "<!-- end of results -->"


class Heading(NamedTuple):
    title: str
    mean: float = 0  # the target for the geometric mean of the ratios, if there is one
    worst: float = 0  # the target for every row


HEADINGS = {
    "training": Heading("Training step", 2.0, 1.3),
    "inference-32": Heading("Inference, batch 32", 1.5),
    "inference-1": Heading("Inference, batch 1", 1.0),
    "networks": Heading("Drawn networks", 1.2, 0.7),
    "layers": Heading("Drawn layers", 1.0),
    "elementwise": Heading("Elementwise ops and reductions", 1.0),
    "tiny": Heading("Tiny graphs"),
    "epochs": Heading("Whole epochs", 1.0),
    "command": Heading("The whole command", 1.0),
    "loading": Heading("Loading a folder", worst=1.0),
    "by-hand": Heading("Hand-written loop against fit", worst=1 / 1.1),
    "threads": Heading("One thread and two"),
    "cold-start": Heading("Start-up, cold kernel cache"),
    "warm-start": Heading("Start-up, warm kernel cache", worst=1.0),
    "demo": Heading("Compiling for the demo"),
    "memory": Heading("Peak memory", worst=2.0),
    "growth": Heading("Memory over 1,000 steps"),
}
CHARTED = ("training", "inference-32", "inference-1", "networks")


def grouped(results: dict[str, Any]) -> list[list[Record]]:
    groups: dict[Any, list[Record]] = {}
    for record in sorted(results["rows"], key=lambda row: list(HEADINGS).index(row["section"])):
        groups.setdefault(group(record), []).append(record)
    return list(groups.values())


def heading(record: Record, cores: int) -> Heading:
    found, notes = HEADINGS[record["section"]], []
    if record["seed"] is not None:
        notes.append(f"seed {record['seed']}")
    if record["threads"] != cores:
        notes.append(f"--threads {record['threads']}")
    if record["avx2"]:
        notes.append("held to AVX2")
        found = Heading(found.title, 1.5) if record["section"] == "training" else found
    if record["device"] != "cpu":
        notes.append(record["device"])
        found = Heading(found.title)
    return found._replace(title=", ".join([found.title, *notes]))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---"] + ["--:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, rule, *rows])


def summary_row(records: list[Record], cores: int) -> list[str] | None:
    title, *wanted = heading(records[0], cores)
    if any("minidl" in record["failed"] for record in records):
        return [title, "", "", "", "**minidl failed**"]
    if not (found := mean_and_worst(records)):
        return None
    targets = [f"{name} {value:.2g}x" for name, value in zip(("mean", "worst"), wanted) if value]
    met = all(value >= target for value, target in zip(found, wanted))
    verdict = ("met" if met else "**missed**") if targets else ""
    return [title, *(f"{value:.2f}x" for value in found), ", ".join(targets), verdict]


def section_table(records: list[Record]) -> str:
    names = list(dict.fromkeys(name for r in records for name in [*r["values"], *r["failed"]]))

    def cells(record: Record) -> list[str]:
        shown = dict.fromkeys(record["failed"], "failed")
        shown |= {name: figure(value) for name, value in record["values"].items()}
        found = ratio(record)
        lead = "" if found is None else f"{found:.2f}x" if found >= 1 else f"**{found:.2f}x**"
        return [record["name"], *(shown.get(name, "not run") for name in names), lead]

    return table([f"In {records[0]['unit']}", *names, "Ratio"], map(cells, records))


def markdown(results: dict[str, Any], picture: str) -> str:
    machine, groups = results["machine"], grouped(results)
    cores = machine["cores"]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    summary = filter(None, (summary_row(records, cores) for records in groups))
    parts = [
        f"Measured on {cores} cores of {machine['cpu']} ({', '.join(machine['vectors'])}), "
        f"{machine['system']}, with {versions}.",
        table(["Section", "Geometric mean", "Worst row", "Target", "Result"], summary),
        f"![Each row's speed as a multiple of the fastest peer's]({picture})",
    ]
    for records in groups:
        parts += [f"### {heading(records[0], cores).title}", section_table(records)]
    return "\n\n".join(parts)


def chart(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    panels = [[record for record in records if ratio(record)] for records in grouped(results)]
    panels = [records for records in panels if records and records[0]["section"] in CHARTED]
    if not panels:
        raise ValueError(f"nothing to chart: no row of {', '.join(CHARTED)} has a ratio")
    heights = [len(records) + 1 for records in panels]
    canvas = Figure(figsize=(7.5, 0.8 + 0.25 * sum(heights)), layout="constrained")
    axes = canvas.subplots(len(panels), squeeze=False, sharex=True, height_ratios=heights)[:, 0]
    for plot, records in zip(axes, panels):
        ratios = [ratio(record) or 0 for record in records]
        colours = ["#2a78b5" if value >= 1 else "#d1603d" for value in ratios]
        bars = plot.barh([record["name"] for record in records], ratios, color=colours)
        plot.bar_label(bars, fmt="%.2fx", padding=3, fontsize=8)
        plot.axvline(1, color="black", linewidth=0.8)
        title = heading(records[0], results["machine"]["cores"]).title
        plot.set_title(title, loc="left", fontsize=10, fontweight="bold")
        plot.invert_yaxis()
        plot.margins(x=0.1)
        plot.tick_params(labelsize=8)
        plot.spines[["top", "right"]].set_visible(False)
    axes[-1].set_xlabel("minidl's speed, as a multiple of the fastest peer's")
    canvas.savefig(path, dpi=110)


def rewrite(results_file: Path, page: Path) -> None:
    results, text = json.loads(results_file.read_text()), page.read_text()
    if START not in text or END not in text:
        raise ValueError(f"{page} lacks the lines {START} and {END}")
    picture = page.with_suffix(".png")
    chart(results, picture)
    before, after = text.partition(START)[0], text.partition(END)[2]
    page.write_text(f"{before}{START}\n\n{markdown(results, picture.name)}\n\n{END}{after}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, help="written by python -m benchmarks")
    parser.add_argument("--page", type=Path, default=Path("docs/speed.md"))
    args = parser.parse_args()
    try:
        rewrite(args.results, args.page)
    except (ValueError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
