"""Compiles the kernels for a GPU that need not be there: `python compile_kernels.py sm_90 [--all]`.

It goes through the library's own launches, and fails if a kernel for up to 32 items spills to memory.
Without `--all`, each kernel gets some of the widths, dtypes and distributions, and other targets get others.
"""

import itertools
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from newton_algorithms.sorting._methods import DISTRIBUTIONS, Laplace, Network
from newton_algorithms.sorting._rank_weights import AmongTop
from newton_algorithms.sorting._triton import blocks, laplace_lists, network_loss, network_operators, spread
from newton_algorithms.sorting._triton.laplace_trial import OPERATIONS
from newton_losses._core.verdicts import TOLERANCES
from newton_losses._guard import Guard
from newton_losses._guard.kernel import screen

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
KERNELS = ["loss", "hessian", "matrix", "sort", "expectation", "log_top"]
WIDTHS, DTYPES = [8, 16, 32, 64, 128], [torch.float32, torch.float64]


def spilled_bytes(compiled):
    if "amdgcn" in compiled.asm:
        return int(re.search(r"\.private_segment_fixed_size: +(\d+)", compiled.asm["amdgcn"])[1])
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True
        )
    return sum(map(int, re.search(r"STACK:(\d+) .*LOCAL:(\d+)", usage).groups()))


def call(kernel, method, x):
    lists = method, x, x.double()
    if kernel == "loss":
        network_loss.losses(*lists, len(x) > 1, 1.0)
    elif kernel == "hessian":
        network_loss.hessian_sum(*lists, x[:, 0])
    else:
        network_operators.operate(method, kernel, x, x[:, :1].long(), x)[1](x)


def compile_in_place_of_running(target):
    """Returns the list that each launch then adds its compiled kernel to."""
    torch.version.hip = "6" if target.backend == "hip" else None
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda device: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    launched, run = [], triton.JITFunction.run
    triton.JITFunction.run = lambda *args, **options: launched.append(
        run(*args, **options | {"warmup": True})
    )
    return launched


def compile_laplace(launched, turn, everything):
    forms = list(itertools.product(sorted({blocks.choose_tile(2**bits) for bits in range(18)}), DTYPES))
    for place, name in enumerate(["spread", *OPERATIONS]):
        for tile, dtype in forms if everything else [forms[(place + turn) % len(forms)]]:
            launched.clear()
            for x in (torch.zeros(16, 16, dtype=dtype), torch.zeros(2, dtype=dtype)[None, 1:]):
                mask, method = None if len(x) > 1 else x == 0, Laplace("laplace", 1, "cauchy", len(x) > 1)
                if name == "spread":
                    spread.standardising_factor(x, mask, tile)
                else:
                    laplace_lists.operate(method, name, x, mask, AmongTop(1), tile)[1](x)
            assert len({compiled.hash for compiled in launched}) == 1
            assert tile > 32 or not spilled_bytes(launched[0]), (name, dtype)


def compile_guard(launched, turn, everything):
    for dtype in TOLERANCES if everything else [list(TOLERANCES)[turn]]:
        for is_large in (False, True):
            launched.clear()
            screen(Guard(), torch.zeros(16, 16, dtype=dtype), 1, None, is_large)
            screen(Guard(), torch.zeros(2, dtype=dtype)[None, 1:], *torch.ones(2).double(), is_large)
            assert len({compiled.hash for compiled in launched}) == 1 + is_large


def main(target, everything=False):
    launched, shapes = compile_in_place_of_running(TARGETS[target]), list(itertools.product(WIDTHS, DTYPES))
    compile_guard(launched, list(TARGETS).index(target), everything)
    compile_laplace(launched, 2 * list(TARGETS).index(target), everything)
    for turn, (kernel, distribution) in enumerate(itertools.product(KERNELS, DISTRIBUTIONS)):
        is_due = (turn + turn // len(DISTRIBUTIONS)) % len(TARGETS) == list(TARGETS).index(target)
        for n, dtype in shapes if everything else [shapes[turn % len(shapes)]] * is_due:
            launched.clear()
            call(kernel, Network("odd_even", 0.1, distribution), torch.zeros(16, n, dtype=dtype))
            # Other sizes and an odd address must meet the same code, which is all that gets checked.
            call(kernel, Network("bitonic", 1.0, distribution), torch.zeros(n, dtype=dtype)[None, 1:])
            assert len({compiled.hash for compiled in launched}) == 1
            assert n > 32 or not spilled_bytes(launched[0]), (kernel, distribution, n, dtype)


if __name__ == "__main__":
    main(sys.argv[1], "--all" in sys.argv)
