"""The docs page says what the results file says, losses included."""

import json
from dataclasses import asdict

import pytest
from PIL import Image

from benchmarks import report, results
from benchmarks.__main__ import SECTIONS
from benchmarks.race import Row

MACHINE = {"cpu": "Some CPU", "vectors": ["avx2"], "cores": 2, "system": "Linux"}


def record(name, failed=(), **values):
    group = {"section": "training", "seed": None, "device": "cpu", "threads": 2, "avx2": False}
    return group | asdict(Row(name, values=values, failed=dict.fromkeys(failed, "why")))


def written(folder, *rows):
    file, page = folder / "results.json", folder / "speed.md"
    file.write_text(json.dumps({"machine": MACHINE, "versions": {"torch": "9.9"}, "rows": rows}))
    page.write_text(f"before\n{report.START}\nstale\n{report.END}\nafter\n")
    report.rewrite(file, page)
    return page.read_text()


def test_ratios_are_against_the_fastest_peer_and_losses_are_shown(tmp_path):
    text = written(
        tmp_path,
        record("wins", minidl=1, torch=40, keras=18),
        record("loses", minidl=4, torch=2),
    )
    assert "| wins | 1 | 40 | 18 | 18.00x |" in text
    assert "| loses | 4 | 2 | not run | **0.50x** |" in text
    assert "| Training step | 3.00x | 0.50x | mean 2x, worst 1.3x | **missed** |" in text
    assert text.startswith("before\n") and text.endswith("\nafter\n") and "stale" not in text
    assert "Some CPU" in text and "torch 9.9" in text
    with Image.open(tmp_path / "speed.png") as chart:
        assert chart.width > 500


def test_a_row_that_minidl_failed_cannot_improve_the_mean(tmp_path):
    wins = record("wins", minidl=1, torch=3)
    assert "| 3.00x | 3.00x | mean 2x, worst 1.3x | met |" in written(tmp_path, wins)
    text = written(tmp_path, wins, record("broken", ["minidl"], torch=2))
    assert "| Training step |  |  |  | **minidl failed** |" in text


def test_results_of_two_machines_are_not_mixed(tmp_path):
    path = tmp_path / "results.json"
    path.write_text(json.dumps({"machine": MACHINE, "rows": []}))
    with pytest.raises(ValueError, match="another machine"):
        results.load(path)


def test_every_section_has_a_table():
    assert list(report.HEADINGS) == list(SECTIONS)


def test_on_a_gpu_the_ratio_is_to_the_fastest_peer_and_never_to_minidl_itself():
    values = {"minidl": 2, "minidl-plain": 1, "torch": 9, "torch-tuned": 8, "torch-graph": 3}
    row = {"name": "a", "unit": "ms", "device": "cuda", "values": values, "failed": {}}
    assert results.line(row).startswith("  1.50x") and "4.00x the eager" in results.line(row)
