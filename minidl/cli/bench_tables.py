"""What `minidl bench` prints."""

from minidl.terminal import format_table, printable
from minidl_kernels.lab.results import Row, distinct, rung_names, totals

COLUMNS = (
    "compile s",
    "median ms",
    "spread",
    "GFLOP/s",
    "of peak",
    "  GB/s",
    "scratch MB",
    "error",
)


def aligned(*texts: str) -> str:
    return "".join(text.rjust(len(title) + 2) for text, title in zip(texts, COLUMNS))


def cells(row: Row, earlier: list[Row]) -> str:
    """A rung's figures, or why it has none. A long error is given in full only the first time."""
    if row["status"] != "ok":
        first, *rest = row["note"].splitlines() or [""]
        if rest and any(other["note"] == row["note"] for other in earlier):
            first, rest = f"{first} (as above)", []
        return f"  {row['status']}: {indented([first, *rest])}"
    scratch = "-" if row["scratch_bytes"] is None else f"{row['scratch_bytes'] / 1e6:.2f}"
    times = f"{row['compile_seconds']:.2f}", f"{row['median_seconds'] * 1e3:.3f}"
    speed = f"{row['spread']:.0%}", f"{row['gflops']:.1f}", f"{row['share_of_peak']:.0%}"
    traffic = f"{row['bytes'] / row['median_seconds'] / 1e9:.1f}"
    return aligned(*times, *speed, traffic, scratch, f"{row['error']:.0e}")


def indented(lines: list[str]) -> str:
    return "\n    ".join(printable(line.expandtabs()) for line in lines)


def print_totals(rows: list[Row], swept: str | None) -> None:
    """A column for each value of a sweep, or else for each kind of a model's layers."""
    columns: dict[str, Row]
    if swept:
        print(f"\nmedian ms, by {swept}")
        columns = {str(value): {"sweep": value} for value in distinct(rows, "sweep")}
    else:
        print("\nmedian ms, summed over the layers")
        columns = {kind: {"kind": kind} for kind in distinct(rows, "kind")}
        columns |= {"all": {}} if len(columns) > 1 else {}
    for pass_name in distinct(rows, "pass"):
        found = [totals(rows, where | {"pass": pass_name}) for where in columns.values()]
        table = [
            [f"  {rung}", *(f"{f[rung].seconds * 1e3:.3f}" if rung in f else "-" for f in found)]
            for rung in rung_names(rows)
            if any(rung in f for f in found)
        ]
        print("\n" + format_table([[pass_name, *columns], *table]))
