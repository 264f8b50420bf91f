import sys

import numpy as np
import pytest
import torch

from tests import GPU

collect_ignore_glob = [] if sys.platform == "linux" else ["*"]  # Triton is built for Linux only


def _dot(builder, a, b, sums, *precision):
    """The interpreter's own calls BLAS, whose sums, unlike a GPU's, depend on a row's place."""
    assert a.data.dtype == b.data.dtype == np.float32
    return type(sums)(np.einsum("ik,kj->ij", a.data, b.data) + sums.data, sums.dtype.scalar)


@pytest.fixture(
    scope="session",
    params=[
        pytest.param("cuda", marks=pytest.mark.cuda, id="gpu")
        if GPU
        else pytest.param("cpu", marks=pytest.mark.triton, id="interpreted")
    ],
)
def kernels(request):
    """A test that takes these runs on the GPU if there is one, and otherwise interpreted."""
    from dssd.kernels.cuda import CudaKernels

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("triton.runtime.interpreter.InterpreterBuilder.create_dot", _dot)
        yield CudaKernels(torch.empty(0, device=request.param).device)
