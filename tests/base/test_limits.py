import pytest

from tmdiag.base.limits import detect_usable_memory


@pytest.mark.parametrize(
    ("cgroup_lines", "files"),
    [
        ("0::/", {"memory.max": "5000"}),
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000", "c/memory.max": "10"}),
        ("3:cpu:/x\n2:memory:/docker/hidden", {"memory/memory.limit_in_bytes": "5000"}),
    ],
)
def test_usable_memory_is_the_lowest_limit_of_the_cgroup_and_its_ancestors(
    tmp_path, cgroup_lines, files
):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert detect_usable_memory(tmp_path) > 2**28
    for name, text in (files | {"proc/self/cgroup": cgroup_lines}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert detect_usable_memory(tmp_path) == 5000
