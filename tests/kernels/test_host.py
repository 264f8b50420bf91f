"""The memory and the cores that a host really leaves to us."""

import os
import sys
import time
from types import SimpleNamespace

import numba
import psutil
import pytest

from dssd.kernels import memory
from dssd.kernels.cpu import CpuKernels, threads

GROUPS = {
    "0::/pod/app": ("pod", "memory.max", "memory.current", "inactive_file"),
    "0::/": ("", "memory.max", "memory.current", "inactive_file"),
    "3:cpu:/\n4:memory:/docker/abc": (
        *("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
    ),
}


@pytest.mark.parametrize("membership", GROUPS)
def test_a_containers_limit_counts_and_its_cached_files_do_not(tmp_path, monkeypatch, membership):
    group, limit, usage, cached = GROUPS[membership]
    (tmp_path / group / "app").mkdir(parents=True)
    files = {
        limit: 4000,
        usage: 3000,
        "memory.stat": f"anon 1\n{cached} 500\n",
        f"app/{limit}": "max",
    }
    for name, content in files.items():
        (tmp_path / group / name).write_text(str(content))
    (tmp_path / "own").write_text(membership)
    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "own")
    monkeypatch.setattr(memory, "GROUPS", tmp_path)
    assert CpuKernels().memory() == (4000, 1500)


@pytest.mark.parametrize(("others", "free"), [(0.0, 2), (0.3, 2), (0.7, 1), (2.0, 1)])
def test_a_core_that_another_program_keeps_busy_gets_no_thread(monkeypatch, others, free):
    now = 0.0

    def times(percpu):
        return [SimpleNamespace(user=now * (others + 1) / 2, system=0.0)] * 2

    monkeypatch.setattr(threads.FreeCores, "_cores", staticmethod(lambda: {0, 1}))
    monkeypatch.setattr(psutil, "cpu_times", times)
    for clock in ("monotonic", "process_time"):
        monkeypatch.setattr(time, clock, lambda: now)
    cores, now = threads.FreeCores(), 1.0
    assert cores.count() == 2  # it may be only a burst
    now = 2.0
    assert cores.count() == free


@pytest.mark.parametrize(
    ("chosen", "layer"), [({}, "workqueue"), ({"NUMBA_THREADING_LAYER": "tbb"}, "tbb")]
)
def test_macos_gets_a_pool_without_openmp_unless_the_user_chose_one(monkeypatch, chosen, layer):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(os, "environ", {**os.environ, **chosen})
        threads.choose_threading_layer()
        found = numba.config.THREADING_LAYER
    numba.config.reload_config()
    assert found == layer
