import os

import pytest

import minidl as md
from minidl_kernels import threads


@pytest.mark.parametrize(
    "files, expected",
    [
        ({}, None),
        ({"cpu.max": "max 100000\n"}, None),
        ({"cpu.max": "150000 100000\n"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, None),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_container_quota(tmp_path, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert threads.quota(tmp_path) == expected


@pytest.mark.parametrize("quota, expected", [(None, 3), (2, 2), (8, 3)])
def test_the_default_respects_affinity_and_quota(monkeypatch, quota, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 5, 9}, raising=False)
    monkeypatch.setattr(threads, "quota", lambda _: quota)
    assert threads.available.__wrapped__() == expected


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", 10**9])
def test_a_bad_count_is_refused(count):
    with pytest.raises(ValueError, match="thread count"):
        md.set_threads(count)
