"""A step: one operation of a recorded program, as plain numbers that compiled code can read."""

from typing import Any

import numpy as np

EMBED, LOAD, STORE, PREPARE, LINEAR, ROTATE, ATTEND = range(7)
SILU, GELU, GELU_TANH = range(1, 4)
ACTIVATIONS = {None: 0, "silu": SILU, "gelu": GELU, "gelu_tanh": GELU_TANH}

_INTEGERS = (
    "op",
    # Addresses of activations, and the bytes from one row to the next.
    *("x", "x_stride", "out", "out_stride", "residual"),
    "width",  # floats in a row of the input, or of the output where there is no input
    "data",  # a matrix's list of strips, a norm's weights, a table, or a layer of the cache
    *("rounded", "rounded_stride"),  # the input as integer blocks, where the weights need that
    # Linear layers. `next` is the index of the following linear step.
    *("strips", "scale", "bias", "activation", "gated", "next"),
    "centred",  # of a norm, which may have a `bias` too
    "column",  # the column of the layout that a load or an embedding follows
    # Attention.
    *("heads", "kv_heads", "head_dim", "rotations", "head_bytes", "block_bytes", "sequence_bytes"),
    *("window", "norms", "kind", "rotated"),
)
_FLOATS = "eps", "factor"  # which scales an embedding, or attention's scores
STEP = np.dtype([(name, np.int64) for name in _INTEGERS] + [(name, np.float64) for name in _FLOATS])
Step = Any  # one record of that type
