"""The table of sorting methods."""

from torch import Tensor

from newton_losses._core.arguments import check_choice, check_positive
from newton_losses._core.torch_private import is_concrete

from ._distributions import DISTRIBUTIONS
from ._laplace import Laplace
from ._method import Method
from ._network import Network
from ._projection import Projection
from ._softmax import Softmax

Temperature = float | Tensor | None

METHODS: dict[str, type[Method]] = {
    "laplace": Laplace,
    "odd_even": Network,
    "bitonic": Network,
    "neural_sort": Softmax,
    "soft_sort": Softmax,
    "projection": Projection,
}


def resolve_names(method: str | None, distribution: str | None, network: str = "odd_even") -> tuple[str, str]:
    """The method and the distribution. Only networks have one, so naming it asks for `network`."""
    if method is None:
        method = "laplace" if distribution is None else network
    return method, "cauchy" if distribution is None else distribution


def choose_method(
    name: str, temperature: Temperature, distribution: str, operation: str = "matrix"
) -> Method:
    """Check the options. For a tensor the method gets temperature 1, and the caller scales the scores."""
    check_choice("method", name, METHODS)
    check_choice("distribution", distribution, DISTRIBUTIONS)
    if temperature is None:
        return METHODS[name].at_default_temperature(name, distribution, operation)
    if isinstance(temperature, Tensor):
        if temperature.numel() != 1:
            raise ValueError(f"temperature must hold one number; got shape {tuple(temperature.shape)}")
        if temperature.is_cpu and is_concrete(temperature):  # elsewhere a bad one gives NaN, with no stall
            check_positive("temperature", temperature.item())
        temperature = 1.0
    check_positive("temperature", temperature)
    return METHODS[name](name, float(temperature), distribution)


def require_matrix(name: str, needed_by: str, instead: str) -> None:
    check_choice("method", name, METHODS)
    if not METHODS[name].has_matrix:
        others = ", ".join(repr(other) for other, method in METHODS.items() if method.has_matrix)
        raise ValueError(
            f"{needed_by} needs a permutation matrix, which {name!r} lacks; use {instead}, or one of {others}"
        )
