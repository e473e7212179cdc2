"""The default number of threads follows the lowest CPU quota above the process."""

import os

import pytest

from graphrt.native.cores import usable_cores

V2 = "30 25 0:26 {root} {folder} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = "31 25 0:27 {root} {folder} rw - cgroup cgroup rw,cpu,cpuacct"
PERIOD = {"cpu.cfs_period_us": "100000", "a/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("mount", "root", "groups", "files", "cores"),
    [
        (V2, "/", "0::/a/b", {"a/b/cpu.max": "250000 100000", "a/cpu.max": "max 100000"}, 3),
        (V2, "/", "0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "200000 100000"}, 2),
        (V2, "/", "0::/a/b", {"a/c/cpu.max": "100000 100000"}, 64),
        (V2, "/", "0::/", {"cpu.max": "50000 100000"}, 1),
        (V2, "/pod", "0::/pod/a", {"a/cpu.max": "400000 100000"}, 4),
        (V1, "/", "2:cpuset:/b\n1:cpu,cpuacct:/a", {"a/cpu.cfs_quota_us": "500000", "cpu.cfs_quota_us": "-1"}, 5),
        (V1, "/docker/1", "1:cpu,cpuacct:/docker/1", {"cpu.cfs_quota_us": "600000"}, 6),
    ],
)
def test_the_lowest_quota_counts(tmp_path, monkeypatch, mount, root, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    files = {f"groups/{name}": text for name, text in (PERIOD | files).items()}
    files |= {"cgroup": groups, "mountinfo": mount.format(root=root, folder=tmp_path / "groups")}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(str(tmp_path)) == cores
    assert usable_cores(str(tmp_path / "no such system")) == 64
