import gc
import os
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings

settings.register_profile(
    "quick",
    max_examples=30,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--cuda", action="store_true", help="run the tests that are marked gpu on CUDA")


def pytest_configure(config):
    gc.set_threshold(100_000)  # compiling makes millions of objects
    if not config.getoption("cuda"):
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported
    elif not torch.cuda.is_available():
        raise pytest.UsageError(f"--cuda needs a GPU, and torch {torch.__version__} sees none")


def pytest_collection_modifyitems(config, items):
    """The networks and Laplace sums have a second back end. The interpreter is too slow at the latter."""
    methods = ["odd_even", "bitonic"] + ["laplace"] * config.getoption("cuda")

    def is_idle(item):
        options = getattr(getattr(item, "callspec", None), "params", {})
        has_kernel = "network" not in options and any(method in item.name for method in methods)
        return options.get("backend") == "triton" and not has_kernel

    items[:] = [item for item in items if not is_idle(item)]


@pytest.fixture(autouse=True)
def _seeded(request):
    # Where CUDA has not started, seeding it formats a traceback, which takes longer than most tests.
    (torch if request.config.getoption("cuda") else torch.default_generator).manual_seed(0)


def adjust_interpreter(monkeypatch):
    from triton.language import int1
    from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder

    def splat(block, scalar, original=interpreter_builder.create_splat):
        """It gives a comparison its operands' type, and then refuses the result as a mask."""
        return original(block, TensorHandle(scalar.data, int1) if scalar.data.dtype == bool else scalar)

    def call(function, *arguments, original=InterpretedFunction.__call__, **options):
        """It prepares the language anew for each function, which only Triton's own need."""
        is_ours = function.fn.__module__.startswith("newton_")
        return (function.rewrite() if is_ours else partial(original, function))(*arguments, **options)

    monkeypatch.setattr(InterpretedFunction, "__call__", call)
    monkeypatch.setattr(interpreter_builder, "create_splat", splat)
    # It never reports an integer's overflow, but spends much of its time looking for one.
    options = replace(interpreter_builder.options, sanitize_overflow=False)
    monkeypatch.setattr(interpreter_builder, "options", options)


@pytest.fixture
def triton_device(request, monkeypatch):
    """Makes CUDA the default device, or else sends CPU tensors a GPU's way, to Triton's interpreter."""
    if find_spec("triton") is None:
        pytest.skip("Triton is for Linux")
    from newton_algorithms._backends import kernels
    from newton_algorithms.sorting._methods import Laplace
    from newton_losses._core.verdicts import verdicts

    monkeypatch.setattr(verdicts, "passed", set())
    monkeypatch.setattr(verdicts, "failed", False)
    if request.config.getoption("cuda"):
        with torch.device("cuda"):
            yield torch.empty(0).device
        return
    if version("triton").startswith("3.6."):
        pytest.skip("this Triton's interpreter cannot loop under NumPy 2.4")
    adjust_interpreter(monkeypatch)
    cpu_only = {"pack": lambda x, mask: None, (Laplace, "top_k_loss"): None}
    for key, kernel in (kernels("sorting", "cuda") | cpu_only).items():
        monkeypatch.setitem(kernels("sorting", "cpu"), key, kernel)
    with np.errstate(all="ignore"):  # a kernel computes both sides of a choice
        yield torch.device("cpu")


@pytest.fixture
def trusted_kernels(request, triton_device, monkeypatch):
    """No check comes first, so the definition cannot stand in for a wrong kernel."""
    from newton_algorithms.sorting._triton import dispatch, launch, network_loss, network_operators

    def launch_in_few_programs(body, method, x, block, tasks, *arguments, **constants):
        block = block._replace(tasks=min(128, 1 << (tasks - 1).bit_length()))
        launch.launch(body, method, x, block, tasks, *arguments, **constants)

    monkeypatch.setattr(dispatch.verdicts, "trusts", lambda *_: True)
    if triton_device.type == "cpu":  # the interpreter's time goes by the number of programs
        few = settings(max_examples=6, phases=[Phase.explicit, Phase.generate])
        for name in ("use", "unwrapped"):  # the second is what an earlier parameter's run has left
            monkeypatch.setattr(request.function, f"_hypothesis_internal_{name}_settings", few, raising=False)
        for module in (network_loss, network_operators):
            monkeypatch.setattr(module, "launch", launch_in_few_programs)


@pytest.fixture(params=["numba", pytest.param("triton", marks=pytest.mark.gpu)])
def backend(request):
    """Repeats a test whose id names a sorting method on the Triton kernels."""
    if request.param == "triton":
        request.getfixturevalue("trusted_kernels")
