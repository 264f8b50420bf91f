import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_gpu_benchmark_runs_through_on_a_tiny_shape_on_the_cpu():
    command = [sys.executable, "-m", "benchmarks.gpu", "--dry-run"]
    table = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert "| Logits of 32 rows, bitwise against 1 | True |" in table
    assert "| Ids against plain decoding | True" in table
    assert "with 32 rows |" in table
