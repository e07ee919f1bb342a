"""The README and the docs say what the results file says, losses included."""

import json
from dataclasses import asdict
from pathlib import Path

import pytest
from PIL import Image

from benchmarks import report, results
from benchmarks.__main__ import SECTIONS
from benchmarks.race import Row

ROOT = Path(__file__).parents[2]
PAGES = ["README.md", "docs/speed.md", "docs/speed-results.md"]
MACHINE = {"cpu": "Some CPU", "vectors": ["avx2"], "cores": 2, "system": "Linux"}


def record(name, failed=(), seed=None, **values):
    group = {"section": "training", "seed": seed, "device": "cpu", "threads": 2, "avx2": False}
    return group | asdict(Row(name, values=values, failed=dict.fromkeys(failed, "why")))


def written(folder, *rows):
    file = folder / "results.json"
    file.write_text(json.dumps({"machine": MACHINE, "versions": {"torch": "9.9"}, "rows": rows}))
    (folder / "docs").mkdir(exist_ok=True)
    for page in PAGES:
        (folder / page).write_text(f"before\n{report.START}\nstale\n{report.END}\nafter\n")
    report.rewrite(file, folder)
    return [(folder / page).read_text() for page in PAGES]


def out_of_date(measured):
    wanted = report.pages(measured, ROOT)
    stale = [page for page in PAGES if (ROOT / page).read_text("utf-8") != wanted[ROOT / page]]
    with Image.open(ROOT / report.CHART) as chart:
        drawn = chart.info["Description"] == report.headline_table(report.headline(measured))
    return stale if drawn else [*stale, report.CHART]


def test_the_published_figures_are_those_of_the_results_file():
    measured = json.loads((ROOT / "docs/speed.json").read_text())
    assert not out_of_date(measured), "run python -m benchmarks.report"
    measured["rows"][0]["values"]["minidl"] *= 10
    assert out_of_date(measured) == [*PAGES, report.CHART]


def test_ratios_are_against_the_fastest_peer_and_losses_are_shown(tmp_path):
    readme, headline, rows = texts = written(
        tmp_path,
        record("wins", minidl=1, torch=40, keras=18),
        record("loses", minidl=4, torch=2),
    )
    assert "| 3.0x (0.50x to 18.0x) |" in readme
    assert "| Training step | 3.00x |  | **0.50x** | 1 of 2 |" in headline
    assert "| wins | 1 | 40 | 18 | 18.00x |" in rows
    assert "| loses | 4 | 2 | not run | **0.50x** |" in rows
    assert "torch 9.9" in rows
    for text in texts:
        assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
        assert "Some CPU" in text


def test_a_loop_without_capture_has_its_own_mean_and_is_no_peer(tmp_path):
    *_, rows = written(tmp_path, record("a", minidl=2, torch=6, **{"minidl-plain": 3}))
    assert "| Training step | 3.00x | 3.00x |" in rows
    assert "| Training step, without capture | 2.00x | 2.00x |" in rows


def test_the_headline_takes_the_held_out_seed_and_shows_the_others(tmp_path):
    peers = {0: 4, report.HELD_OUT: 2, 1: 0.5}
    rows = (record("a", seed=seed, minidl=1, torch=time) for seed, time in peers.items())
    readme, headline, _ = written(tmp_path, *rows)
    assert "| 2.0x (0.50x to 4.0x) |" in readme
    assert "| 2.00x | **0.50x** to 4.00x | **0.50x** | 1 of 3 |" in headline


@pytest.mark.parametrize("seed", [report.HELD_OUT, 1])
def test_a_row_that_minidl_failed_cannot_improve_the_mean(seed, tmp_path):
    wins = record("wins", seed=report.HELD_OUT, minidl=1, torch=3)
    for text in written(tmp_path, wins, record("broken", ["minidl"], seed, torch=2)):
        assert "**minidl failed**" in text


def test_results_of_two_machines_are_not_mixed(tmp_path):
    path = tmp_path / "results.json"
    path.write_text(json.dumps({"machine": MACHINE, "rows": []}))
    with pytest.raises(ValueError, match="another machine"):
        results.load(path)


def test_every_section_has_a_table():
    assert list(report.TITLES) == list(SECTIONS)


def test_on_a_gpu_the_ratio_is_to_the_fastest_peer_and_never_to_minidl_itself():
    values = {"minidl": 2, "minidl-plain": 1, "torch": 9, "torch-tuned": 8, "torch-graph": 3}
    row = {"name": "a", "unit": "ms", "device": "cuda", "values": values, "failed": {}}
    assert results.line(row).startswith("  1.50x") and "4.00x the eager" in results.line(row)
