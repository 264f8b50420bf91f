import json
import os
import subprocess
import sys

import pytest

SHARED_KIB = {75: 64, 80: 163, 90: 227, 120: 99}  # for one program, by architecture
KERNELS = {
    "embed",
    "normalise",
    "linear",
    "rotate",
    "attend_far",
    "attend_near",
    "exchange",
    "move",
    "pick",
}


@pytest.mark.triton
@pytest.mark.parametrize("architecture", SHARED_KIB)
@pytest.mark.slow_except("90")
def test_every_kernel_builds_within_shared_memory_and_rounds_no_product(architecture):
    command = [sys.executable, "-m", "tests.kernels.cuda.build", str(architecture)]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    built = json.loads(done.stdout)
    assert {each["name"] for each in built} == KERNELS
    for each in built:
        assert each["shared"] <= 1024 * SHARED_KIB[architecture], each
        assert not each["rounded"], each
