"""Compiles every kernel for one kind of GPU, with none present.

python -m tests.kernels.cuda.build 90
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from dssd.kernels.cuda import CudaKernels
from dssd.kernels.cuda.ops import TritonOps
from dssd.kernels.cuda.tuning import tuning_for
from dssd.kernels.protocol import Attention, Linear, Norm, Rope


def build(architecture):
    """Each launch goes as far as `triton.compile`, with the arguments that it really has."""
    built, target = [], GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: target,
        )
    )

    def compile_only(ops, kernel, grid, *arguments, **options):
        done = kernel.warmup(ops.layout, *arguments, grid=grid, **options)
        products = [line for line in done.asm["ttir"].splitlines() if " tt.dot " in line]
        rounded = [line for line in products if "tf32x3" not in line and "xbf16>" not in line]
        built.append({"name": done.name, "shared": done.metadata.shared, "rounded": rounded})

    TritonOps._run = compile_only
    kernels = CudaKernels(torch.device("cpu"))
    kernels.tuning = tuning_for(divmod(architecture, 10))
    hidden, shape = 1024, Attention(8, 2, 128, Rope.usual(96, 1e4))
    shape = replace(shape, windows={0: 40}, norms=torch.ones(1, 2, 128))
    ones = torch.ones(2 * hidden, hidden)
    qkv = kernels.matrix(Linear(ones[:1536].bfloat16(), norm=Norm(ones[0])))
    gated = kernels.matrix(
        Linear(ones, bias=ones[:, 0], norm=Norm(ones[0]), activation="silu", gated=True).quantized()
    )
    wide = kernels.matrix(replace(Linear(ones[:, :64].repeat(25, 1)), norm=Norm(ones[0, :64])))
    centred = Norm(ones[0], bias=ones[0], centred=True)
    half = kernels.matrix(Linear(ones[:64].half(), norm=centred, activation="gelu"))
    cache, table = kernels.cache(shape, 1, 64), kernels.table(64, hidden)

    def compute(ops):
        x = ops.embed(qkv)
        ops.store(table, ops.linear(ops.attend(ops.linear(x, qkv), cache, 0), gated, residual=x))
        return [ops.linear(ops.linear(ops.load(table), half), wide)]

    kernels.picker(kernels.compile(compute, 1), wide.outputs)
    kernels.mover(cache, [])
    return built


if __name__ == "__main__":
    print(json.dumps(build(int(sys.argv[1]))))
