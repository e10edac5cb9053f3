import pytest

from dldoctor.system import resources

# Case -> (files under the cgroup root, expected quota in cores). "cgroup" replaces /proc/self/cgroup.
QUOTA_CASES = {
    "v2-parent-limit": ({"cgroup": "0::/a/b", "a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 1.5),
    "v1-root-limit": (
        {
            "cgroup": "3:cpu,cpuacct:/a",
            "cpu,cpuacct/cpu.cfs_quota_us": "200000",
            "cpu,cpuacct/cpu.cfs_period_us": "100000",
        },
        2,
    ),
    "v1-unlimited": ({"cgroup": "3:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
    "no-cgroups": ({}, None),
}


@pytest.mark.parametrize(("files", "expected_quota"), QUOTA_CASES.values(), ids=QUOTA_CASES)
def test_core_quota_is_minimum_over_ancestors(tmp_path, monkeypatch, files, expected_quota):
    for name, content in files.items():
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP_PATH", tmp_path / "cgroup")

    assert resources.get_core_quota() == expected_quota
