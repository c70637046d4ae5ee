"""The limits of a job's cgroups, from files that are laid out as Linux does it."""

import os

import psutil
import pytest

from recbench.limits import usable_cores, usable_host_bytes

MIB = 2**20
TASK = "/slurm/job_7/step_0/task_0"
V2 = {
    "groups": f"0::{TASK}",
    "mounts": ["36 27 0:32 {root} {folder}/all rw,relatime shared:9 - cgroup2 cgroup2 rw,nsdelegate"],
    "unlimited": {"all/memory.max": "max", "all/cpu.max": "max 100000"},
    "limited": {"all/memory.max": 64 * MIB, "all/cpu.max": "50000 100000"},
}
V1 = {
    "groups": f"5:cpuset:/\n4:memory:{TASK}\n1:cpu,cpuacct:{TASK}\n0::/",
    "mounts": [
        "37 36 0:33 {root} {folder}/cpu rw,relatime - cgroup cgroup rw,cpu,cpuacct",
        "40 36 0:36 {root} {folder}/memory rw,relatime - cgroup cgroup rw,memory",
        "46 36 0:42 / {folder}/unified rw,relatime - cgroup2 cgroup2 rw",
    ],
    "unlimited": {"memory/memory.limit_in_bytes": 2**63 - 4096, "cpu/cpu.cfs_quota_us": -1},
    "limited": {"memory/memory.limit_in_bytes": 64 * MIB, "cpu/cpu.cfs_quota_us": 50000},
}


def lay_out(folder, version, root, limited):
    """Only the group `limited` has limits, and only the groups from `root` down are mounted."""
    (folder / "cgroup").write_text(f"{version['groups']}\n")
    mounts = ["27 1 254:0 / / rw,relatime - ext4 /dev/vda rw", *version["mounts"]]
    (folder / "mountinfo").write_text("".join(f"{line.format(root=root, folder=folder)}\n" for line in mounts))
    for group in {"/slurm/job_7", "/slurm/job_7/step_0", TASK, limited}:
        files = version["limited" if group == limited else "unlimited"] | {"cpu/cpu.cfs_period_us": 100000}
        for name, value in files.items():
            mount, _, file = name.partition("/")
            path = folder / mount / os.path.relpath(group, root) / file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{value}\n")


@pytest.mark.parametrize("version", [V1, V2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    ("root", "limited", "binds"),
    [("/", "/slurm/job_7", True), ("/", TASK, True), ("/slurm/job_7", "/slurm/job_7", True), ("/", "/other", False)],
    ids=["the job's", "the task's", "a container's", "another job's"],
)
@pytest.mark.usefixtures("one_core")
def test_a_limit_counts_from_any_group_above_the_process(version, root, limited, binds, tmp_path):
    lay_out(tmp_path, version, root, limited)
    expected = (64 * MIB, 0.5) if binds else (psutil.virtual_memory().total, 1)
    assert (usable_host_bytes(tmp_path), usable_cores(tmp_path)) == expected


def test_without_cgroups_the_machine_is_the_limit(tmp_path):
    assert usable_host_bytes(tmp_path) == psutil.virtual_memory().total
    assert usable_cores(tmp_path) == len(os.sched_getaffinity(0))


def test_the_cores_are_unknown_once_openmp_binds_threads():
    os.environ["OMP_PROC_BIND"] = "close"
    assert usable_cores() is None
