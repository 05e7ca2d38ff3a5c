"""A Numba eigensolver for many small matrices: eight at a time, one in each SIMD lane.

LAPACK spends most of a small problem waiting on the divisions and square roots of single rotations. The
same Householder reduction and implicit QR steps, written without branches, serve eight matrices at once.
The vector type lives in this file because Numba's cache does not notice changes in another.
"""

import contextlib
import math
import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 8


class _Lanes(types.Type):
    """LANES floats in vector registers, with +, −, * and /. Arrays hold them along their last axis."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(_Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Any) -> None:
        super().__init__(manager, lanes, ir.VectorType(manager.lookup(lanes.dtype).get_value_type(), LANES))


def _define(function: Callable[..., Any], arity: int, emit: Callable[..., Any]) -> None:
    def result(*operands: Any) -> Any:
        return operands[0] if all(isinstance(x, _Lanes) for x in operands) else None

    type_callable(function)(lambda _: (lambda a: result(a)) if arity == 1 else (lambda a, b: result(a, b)))
    lower_builtin(function, *[_Lanes] * arity)(lambda _, builder, __, args: emit(builder, *args))


def _llvm(name: str) -> Callable[..., Any]:
    def emit(builder: Any, *args: Any) -> Any:
        vector = args[0].type
        symbol = f"llvm.{name}.v{LANES}{vector.element.intrinsic_name}"
        signature = ir.FunctionType(vector, [vector] * len(args))
        return builder.call(cgutils.get_or_insert_function(builder.module, signature, symbol), args)

    return emit


_define(operator.add, 2, ir.IRBuilder.fadd)
_define(operator.sub, 2, ir.IRBuilder.fsub)
_define(operator.mul, 2, ir.IRBuilder.fmul)
_define(operator.truediv, 2, ir.IRBuilder.fdiv)
_define(math.copysign, 2, _llvm("copysign"))
_define(math.sqrt, 1, _llvm("sqrt"))
_define(math.fabs, 1, _llvm("fabs"))


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, args[0])
    vector = context.get_value_type(_Lanes(kind.dtype))
    offset = builder.add(builder.mul(args[1], builder.extract_value(array.shape, 1)), args[2])
    return builder.gep(builder.bitcast(array.data, vector.as_pointer()), [offset])


@intrinsic
def _get(_: Any, array: Any, i: Any, j: Any) -> Any:
    """array[i, j, :] of a contiguous array."""
    signature = _Lanes(array.dtype)(array, types.intp, types.intp)
    return signature, lambda context, builder, *call: builder.load(_address(context, builder, *call), align=4)


@intrinsic
def _set(_: Any, array: Any, i: Any, j: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[3], _address(context, builder, signature, args), align=4)

    return types.void(array, types.intp, types.intp, value), emit


@intrinsic
def _if_above(_: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """In each lane, `then` if a > b, else `otherwise`."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args[:2]), *args[2:])

    return a(a, b, then, otherwise), emit


def _jit(function: Callable[..., Any]) -> Any:
    compiled = numba.njit(nogil=True, error_model="numpy", fastmath={"contract"})(function)
    with contextlib.suppress(RuntimeError):  # no folder is writable
        compiled.enable_caching()
    return compiled


# Rows of the scratch array: the tridiagonal matrix, the reflections' factors, a vector, and constants.
_DIAGONAL, _BESIDE, _BETA, _WORK, _CONSTANTS = range(5)


@_jit
def _constants(t: Any) -> Any:
    return _get(t, _CONSTANTS, 0), _get(t, _CONSTANTS, 1), _get(t, _CONSTANTS, 2)


@_jit
def _tridiagonalise(a: Any, t: Any, n: int) -> None:
    """Reduce the upper triangle of `a` into `t`, leaving reflection k in the rest of row k."""
    zero, one, tiny = _constants(t)
    for k in range(n - 1):
        squares = zero
        for j in range(k + 1, n):
            squares = squares + _get(a, k, j) * _get(a, k, j)
            _set(t, _WORK, j, zero)
        signed = math.copysign(math.sqrt(squares), _get(a, k, k + 1))
        head = _get(a, k, k + 1) + signed
        beta = _if_above(math.fabs(signed), tiny * tiny, one / (signed * head), zero)
        _set(a, k, k + 1, head)
        _set(t, _BESIDE, k, zero - signed)
        _set(t, _BETA, k, beta)
        overlap = zero
        for i in range(k + 1, n):  # p = βAv
            v = _get(a, k, i)
            p = _get(t, _WORK, i) + _get(a, i, i) * v
            for j in range(i + 1, n):
                entry = _get(a, i, j)
                p = p + entry * _get(a, k, j)
                _set(t, _WORK, j, _get(t, _WORK, j) + entry * v)
            _set(t, _WORK, i, beta * p)
            overlap = overlap + beta * p * v
        for i in range(n - 1, k, -1):  # A ← A − vwᵀ − wvᵀ, with w = p − ½β(pᵀv)v
            v = _get(a, k, i)
            w = _get(t, _WORK, i) - beta * overlap / (one + one) * v
            _set(t, _WORK, i, w)
            for j in range(i, n):
                _set(a, i, j, _get(a, i, j) - v * _get(t, _WORK, j) - w * _get(a, k, j))
    for k in range(n):
        _set(t, _DIAGONAL, k, _get(a, k, k))
    _set(t, _BESIDE, n - 1, zero)


@_jit
def _multiply_reflections(a: Any, t: Any, n: int) -> None:
    """Overwrite `a` with the basis, in rows, in which the matrix is tridiagonal."""
    zero, one, _ = _constants(t)
    for k in range(n - 1, -1, -1):
        for i in range(k + 1, n):
            overlap = zero
            for j in range(k + 1, n):
                overlap = overlap + _get(a, i, j) * _get(a, k, j)
            overlap = overlap * _get(t, _BETA, k)
            for j in range(k + 1, n):
                _set(a, i, j, _get(a, i, j) - overlap * _get(a, k, j))
        for j in range(k + 1, n):
            _set(a, k, j, zero)
            _set(a, j, k, zero)
        _set(a, k, k, one)


@_jit
def _split(t: Any, last: int) -> None:
    """Zero the entries beside the diagonal that no shift could resolve."""
    zero, _, tiny = _constants(t)
    for k in range(last):
        beside = _get(t, _BESIDE, k)
        size = math.fabs(_get(t, _DIAGONAL, k)) + math.fabs(_get(t, _DIAGONAL, k + 1))
        _set(t, _BESIDE, k, _if_above(math.fabs(beside), tiny * (size + math.sqrt(tiny)), beside, zero))


@_jit
def _sweep(a: Any, t: Any, last: int, width: int) -> None:
    """One implicit QR step on rows up to `last`, each lane shifted towards its last unsettled eigenvalue."""
    zero, one, tiny = _constants(t)
    upper, lower, beside = zero, zero, one
    for k in range(last):
        size = math.fabs(_get(t, _BESIDE, k))
        upper = _if_above(size, zero, _get(t, _DIAGONAL, k), upper)
        lower = _if_above(size, zero, _get(t, _DIAGONAL, k + 1), lower)
        beside = _if_above(size, zero, size, beside)
    half = (upper - lower) / (one + one)
    shift = lower - beside * beside / (half + math.copysign(math.sqrt(half * half + beside * beside), half))

    x, bulge, linked, b = zero, zero, zero, _get(t, _BESIDE, 0)
    for k in range(last):
        upper, lower = _get(t, _DIAGONAL, k), _get(t, _DIAGONAL, k + 1)
        # After a split, the block that follows starts a bulge of its own.
        x, bulge = _if_above(linked, zero, x, upper - shift), _if_above(linked, zero, bulge, b)
        r = math.sqrt(x * x + bulge * bulge)
        rotates = _if_above(r, tiny * tiny, math.fabs(bulge), zero)
        c, s = _if_above(rotates, zero, x / r, one), _if_above(rotates, zero, bulge / r, zero)
        if k > 0:
            _set(t, _BESIDE, k - 1, _if_above(linked, zero, _if_above(rotates, zero, r, x), zero))
        change = (lower - upper) * s + (c + c) * b
        _set(t, _DIAGONAL, k, upper + s * change)
        _set(t, _DIAGONAL, k + 1, lower - s * change)
        linked, following = math.fabs(_get(t, _BESIDE, k)), _get(t, _BESIDE, k + 1)
        x, bulge, b = c * change - b, s * following, c * following
        for j in range(width):
            p, q = _get(a, k, j), _get(a, k + 1, j)
            _set(a, k, j, c * p + s * q)
            _set(a, k + 1, j, c * q - s * p)
    _set(t, _BESIDE, last - 1, x)


@_jit
def _diagonalise(a: Any, t: Any, n: int, width: int) -> None:
    sweeps = 0
    _split(t, n - 1)
    for last in range(n - 1, 0, -1):
        for lane in range(LANES):
            while t[_BESIDE, last - 1, lane] != 0:
                _sweep(a, t, last, width)
                _split(t, last)
                sweeps += 1
                if sweeps > 30 * n:
                    raise RuntimeError("the eigendecomposition did not converge")


@_jit
def _solve(A: Any, values: Any, rows: Any, a: Any, t: Any) -> None:
    count, n, width = rows.shape
    scales, order = np.ones(LANES), np.empty(n, np.intp)
    for first in range(0, count, LANES):
        for lane in range(LANES):
            matrix = A[min(first + lane, count - 1)]
            largest = 0.0
            for i in range(n):
                for j in range(i, n):
                    largest = max(largest, abs(matrix[i, j]))
            scales[lane] = math.ldexp(
                0.5, max(math.frexp(largest)[1], -1000)
            )  # a power of two rounds nothing
            factor = 1 / scales[lane]
            for i in range(n):
                for j in range(i, n):
                    a[i, j, lane] = matrix[i, j] * factor
        _tridiagonalise(a, t, n)
        if width:
            _multiply_reflections(a, t, n)
        _diagonalise(a, t, n, width)
        for lane in range(min(LANES, count - first)):
            for i in range(n):  # an insertion sort
                j = i
                while j > 0 and t[_DIAGONAL, order[j - 1], lane] > t[_DIAGONAL, i, lane]:
                    order[j] = order[j - 1]
                    j -= 1
                order[j] = i
            for i in range(n):
                values[first + lane, i] = t[_DIAGONAL, order[i], lane] * scales[lane]
                for j in range(width):
                    rows[first + lane, i, j] = a[order[i], j, lane]


def solve(A: np.ndarray, vectors: bool) -> tuple[np.ndarray, np.ndarray]:
    """Ascending eigenvalues and rows of eigenvectors, for contiguous, finite matrices (count, n, n)."""
    count, n, _ = A.shape
    values, rows = np.empty((count, n), A.dtype), np.empty((count, n, n if vectors else 0), A.dtype)
    pitch = max(n, 3) | 1  # odd, so that rows do not share cache sets
    memory = np.empty((n + 5) * pitch * LANES + 16, A.dtype)
    aligned = memory[-memory.ctypes.data % 64 // A.itemsize :][: len(memory) - 16].reshape(-1, pitch, LANES)
    aligned[n + _CONSTANTS, :3] = [[0], [1], [np.finfo(A.dtype).eps / 2]]
    _solve(A, values, rows, aligned[:n], aligned[n:])
    return values, rows
