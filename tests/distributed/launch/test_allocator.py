"""Tuning glibc's allocator."""

import sys

import pytest

from paceline._internal.core.errors import SettingError
from paceline._internal.launch import allocator, hardware
from tests.support.harness import paceline
from tests.support.launching import plan

pytestmark = pytest.mark.usefixtures("own_home")

HUGE_PAGES = "glibc.malloc.hugetlb=1"
GIVEN_BACK = """
import psutil
block = b"x" * 2**27
before = psutil.Process().memory_info().rss
del block
print((before - psutil.Process().memory_info().rss) >> 26)
"""


def tunables(*flags):
    return plan(*flags, __file__).environment.get("GLIBC_TUNABLES")


@pytest.fixture
def new_glibc(monkeypatch, tmp_path):
    (tmp_path / "enabled").write_text("always [madvise] never")
    monkeypatch.setattr(allocator, "_KERNEL_SWITCH", tmp_path / "enabled")
    monkeypatch.setattr(allocator, "glibc_release", lambda: (2, 36))
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)


def test_huge_pages_are_the_default_on_the_cpu_only(new_glibc, monkeypatch):
    monkeypatch.setattr(hardware, "is_cpu_build", lambda: False)  # Doubles for a node with GPUs.
    monkeypatch.setattr(hardware, "find_accelerators", lambda: ("cuda", 4))
    assert tunables("--cpu") == tunables("--cpu_allocator", "huge_pages") == HUGE_PAGES
    assert tunables() is tunables("--cpu", "--cpu_allocator", "system") is None


def test_the_default_gives_way_and_a_choice_is_refused(new_glibc, monkeypatch):
    monkeypatch.setenv("GLIBC_TUNABLES", f"glibc.rtld.nns=8:{HUGE_PAGES}")
    assert tunables("--cpu") is None
    assert tunables("--cpu_allocator", "keep_freed").startswith("glibc.rtld.nns=8:glibc.malloc.mmap_max=0:")
    assert tunables("--cpu", "--cpu_allocator", "system") == "glibc.rtld.nns=8"
    monkeypatch.setenv("GLIBC_TUNABLES", "glibc.malloc.hugetlb=0")
    assert tunables("--cpu") is None
    with pytest.raises(SettingError, match="hugetlb=0 in the environment"):
        tunables("--cpu_allocator", "keep_freed")
    monkeypatch.delenv("GLIBC_TUNABLES")
    monkeypatch.setattr(allocator, "glibc_release", tuple)
    assert tunables("--cpu") is None
    with pytest.raises(SettingError, match=r"needs glibc 2\.35"):
        tunables("--cpu_allocator", "huge_pages")


def test_huge_pages_are_refused_where_the_kernel_gives_none(new_glibc, tmp_path):
    (tmp_path / "enabled").write_text("always madvise [never]")
    with pytest.raises(SettingError, match="transparent huge pages, which are off"):
        tunables("--cpu_allocator", "huge_pages")


@pytest.mark.skipif(not allocator.glibc_release(), reason="needs glibc")
def test_keep_freed_keeps_what_the_default_gives_back(tmp_path):
    (tmp_path / "script.py").write_text(GIVEN_BACK)
    assert int(paceline("launch", "--cpu", tmp_path / "script.py").stdout) > 0
    assert int(paceline("launch", "--cpu", "--cpu_allocator", "keep_freed", tmp_path / "script.py").stdout) == 0


def test_a_cpu_build_of_torch_is_known_without_loading_it():
    import torch

    assert hardware.is_cpu_build() == torch.__version__.endswith("+cpu")
    assert not hardware.is_cpu_build() or torch.accelerator.current_accelerator() is None


def test_a_gpu_build_that_shadows_a_cpu_build_is_not_taken_for_it(tmp_path, monkeypatch):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").touch()
    (tmp_path / "torch/version.py").write_text("__version__ = '2.13.0+cu130'")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    assert not hardware.is_cpu_build()
