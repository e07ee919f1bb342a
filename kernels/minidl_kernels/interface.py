"""What a back end provides.

Images are (batch, height, width, channels). Arguments have been checked by the caller, and the
floats of one call share a type. Inputs may be strided views and are never written to.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextvars import Context
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from minidl_kernels import buffers
from minidl_kernels.formulas import Formula as Formula
from minidl_kernels.formulas import flush_subnormals, some_results, twice
from minidl_kernels.graph import Graph
from minidl_kernels.sparse import SparseMatrix
from minidl_kernels.window import Window

Array = NDArray[Any]  # or, on a GPU, a CuPy array
Shape = tuple[int, ...]

# In here inf and NaN are results, as in compiled kernels. `np.errstate` takes longer to enter.
QUIET = Context()
QUIET.run(np.seterr, all="ignore")


class Activation(NamedTuple):
    """For a fused kernel. It never decreases, so it may swap places with a max-pool."""

    name: str
    forward: Formula  # x -> y
    backward: Formula  # (grad, y) -> the gradient of x


IDENTITY = Activation("identity", lambda x: x, lambda grad, y: grad)


class ConvBlock(NamedTuple):
    """A convolution, and what follows it."""

    window: Window
    groups: int
    activation: Activation | None
    pool: Window | None


class Update(NamedTuple):
    """A weight, with what an optimizer's step needs to change it."""

    weight: Array
    grad: Array | tuple[Array, Array]  # or its factors (x, y), where it is x.T @ y
    state: Sequence[Array]


class Backend(ABC):
    device = "cpu"
    xp: ModuleType = np  # the namespace of its arrays
    fuses = False  # whether the fused kernels below are worth calling
    captures = False  # whether it has graphs

    def describe(self) -> dict[str, str]:
        """The hardware and libraries that it runs on."""
        return {"numpy": np.__version__}

    def seconds(self, work: Callable[[], object]) -> float:
        """How long the device takes over `work`."""
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def graph(self) -> Graph:
        raise NotImplementedError(f"the {self.device} device has no graphs")

    # Memory

    def free_bytes(self) -> int:
        """What is left of the device's own memory. The CPU has none but the host's."""
        return 0

    def empty(self, shape: Shape, dtype: DTypeLike) -> Array:
        return buffers.empty(shape, dtype)

    def full(self, shape: Shape, value: float, dtype: DTypeLike) -> Array:
        out = self.empty(shape, dtype)
        out.fill(value)
        return out

    def upload(self, values: Array, dtype: DTypeLike) -> Array:
        """A C-ordered copy, on this device, of a NumPy array or of one of its own."""
        out = self.empty(values.shape, dtype)
        out[...] = values
        return out

    def overwrite(self, array: Array, values: Array) -> None:
        """`upload`, into an array that exists. From the host, it must be C-ordered."""
        array[...] = values

    def download(self, array: Array) -> Array:
        """As a NumPy array, which may share memory with `array`."""
        return array

    def compute(self, function: Callable[..., Any], *arrays: Any) -> Any:
        """New arrays from these, by any function in terms of `xp`. A graph can repeat the call."""
        return function(*arrays)

    def reshape(self, x: Array, shape: Shape) -> Array:
        """For an `x` that may be strided, where it makes a copy, which a graph has to repeat."""
        return x.reshape(shape)

    def index(self, x: Array, index: tuple[Any, ...]) -> Array:
        """`x[index]`, with NumPy's rules and errors. Arrays in the index are NumPy's."""
        return np.asarray(x[index])

    def index_grad(self, grad: Array, x_shape: Shape, index: tuple[Any, ...]) -> Array:
        dx = self.full(x_shape, 0, grad.dtype)
        if any(isinstance(part, np.ndarray) for part in index):
            np.add.at(dx, index, grad)  # an element may be picked twice
        else:
            dx[index] = grad
        return dx

    def cut(self, x: Array, axis: int, start: int, stop: int) -> Array:
        """These positions along an axis, as a view or a copy."""
        return x[(slice(None),) * axis + (slice(start, stop),)]

    def concatenate(self, parts: Sequence[Array], axis: int) -> Array:
        return np.concatenate(parts, axis)

    # Elementwise arithmetic and sums

    def map(self, formula: Formula, *operands: Array | float) -> Array:
        """`formula` of broadcast operands."""
        result: Array = self.xp.asarray(QUIET.copy().run(formula, *operands))
        return result

    @np.errstate(all="ignore")
    def map_all(
        self, formula: Formula, *operands: Array | float, into: Sequence[Array] = ()
    ) -> Sequence[Array]:
        """Several results from a few small arrays. They may go `into` C-ordered operands."""
        results: Sequence[Array] = formula(*operands)
        for array, result in zip(into, results):
            array[...] = result
        return into or results

    def sum(self, x: Array, axes: Shape) -> Array:
        """The sum over `axes`, which stay in the shape with length 1."""
        # Down a long column NumPy adds one value at a time, and float32 would drift.
        return self.xp.asarray(x.sum(axes, np.float64, keepdims=True), x.dtype)  # type: ignore[no-any-return]

    def max(self, x: Array, axes: Shape) -> Array:
        return self.xp.asarray(x.max(axes, keepdims=True))  # type: ignore[no-any-return]

    def extremes(self, x: Array) -> Array:
        """The smallest value and the largest, in an array of two."""
        return self.concatenate([x.min().reshape(1), x.max().reshape(1)], 0)

    @np.errstate(all="ignore")
    def channel_sums(self, formula: Formula, *operands: Array | float) -> list[Array]:
        """Each of `formula`'s results, summed over all axes but the last."""
        terms = formula(*operands)
        return [self.sum(term, tuple(range(term.ndim - 1))).reshape(-1) for term in terms]

    def map_and_sum(self, formula: Formula, outputs: int, *operands: Array | float) -> list[Array]:
        """So many of `formula`'s results as they are, and then the `channel_sums` of the rest."""
        results = self.map_all(some_results(formula, 0, outputs), *operands) if outputs else ()
        return [*results, *self.channel_sums(some_results(formula, outputs, None), *operands)]

    def image_sums(self, formula: Formula, *operands: Array | float) -> list[Array]:
        """`channel_sums` of each image: from (batch, pixels, channels) to (batch, 1, channels)."""
        return [self.sum(term, (1,)) for term in self.map_all(formula, *operands)]

    def moments(self, x: Array) -> tuple[Array, Array]:
        """The mean and the variance of each channel."""
        count = x.size // x.shape[-1]
        mean = self.bias_grad(x) / count
        (squares,) = self.channel_sums(lambda x, mean: [(x - mean) * (x - mean)], x, mean)
        return mean, squares / count

    def bias_grad(self, grad: Array) -> Array:
        return self.channel_sums(lambda x: [x], grad)[0]

    def softmax(self, x: Array, axis: int, log: bool = False) -> Array:
        """Or its logarithm. With the maximum subtracted first, exp cannot overflow."""
        largest = self.max(x, (axis,))
        powers = self.map(lambda x, largest: np.exp(x - largest), x, largest)
        total = self.sum(powers, (axis,))
        if log:
            return self.map(lambda x, a, b: x - a - b, x, largest, self.map(np.log, total))
        return self.map(np.divide, powers, total)

    def softmax_grad(self, grad: Array, y: Array, axis: int, log: bool = False) -> Array:
        if log:
            total = self.sum(grad, (axis,))
            return self.map(lambda grad, y, total: grad - np.exp(y) * total, grad, y, total)
        total = self.sum(self.map(np.multiply, grad, y), (axis,))
        return self.map(lambda grad, y, total: y * (grad - total), grad, y, total)

    def log_softmax(self, x: Array) -> Array:
        return self.softmax(x, x.ndim - 1, log=True)

    @abstractmethod
    def layer_norm(
        self, x: Array, weight: Array, bias: Array, eps: float
    ) -> tuple[Array, Array]: ...

    @abstractmethod
    def layer_norm_grads(
        self, grad: Array, x: Array, statistics: Array, weight: Array
    ) -> tuple[Array, Array, Array]: ...

    @np.errstate(all="ignore")
    def update(
        self,
        rule: Formula,
        weight: Array,
        grad: Array,
        state: Sequence[Array],
        settings: Sequence[float],
    ) -> None:
        """In place: `weight, *state = rule(weight, grad, *state, *settings)`, C-ordered both."""
        tiny = float(np.finfo(weight.dtype).tiny)
        # A copy, since other tensors may hold the gradient and the rule may say `grad += ...`.
        results = flush_subnormals(rule)(weight, grad.copy(), *state, *settings, tiny)
        for old, new in zip([weight, *state], results):
            old[...] = new

    def update_all(self, rule: Formula, changes: Sequence[Update], settings: Array) -> None:
        """Update weights of one type. `settings` has a row of float64 for each."""
        for (weight, grad, state), row in zip(changes, settings.tolist()):
            whole = self.matmul(grad[0].T, grad[1]) if isinstance(grad, tuple) else grad
            self.update(rule, weight, whole, state, row)

    @abstractmethod
    def dropout(self, x: Array, rate: float, key: Array) -> Array:
        """Zero the elements that `noise.is_kept` rejects, and scale the rest by 1 / (1 - rate).

        `key` holds one uint64.
        """

    # Products

    @abstractmethod
    def matmul(self, a: Array, b: Array, bias: Array | None = None) -> Array:
        """(rows, depth) times (depth, columns), plus `bias` on every row."""

    @abstractmethod
    def im2col(self, x: Array, window: Window) -> Array:
        """One row for each position of the window, holding the patch under it."""

    @abstractmethod
    def col2im(self, columns: Array, x_shape: Shape, window: Window) -> Array:
        """The transpose of im2col: add every patch back where it came from."""

    @abstractmethod
    def conv2d(self, x: Array, w: Array, bias: Array | None, window: Window, groups: int) -> Array:
        """`w` is (height, width, channels / groups, filters)."""

    @abstractmethod
    def conv2d_input_grad(
        self, grad: Array, w: Array, x_shape: Shape, window: Window, groups: int
    ) -> Array: ...

    @abstractmethod
    def conv2d_weight_grad(self, grad: Array, x: Array, window: Window, groups: int) -> Array: ...

    # Pooling and resampling

    @abstractmethod
    def max_pool(self, x: Array, window: Window) -> tuple[Array, Array]:
        """The largest value in each window, and the number of its tap, counted row by row."""

    @abstractmethod
    def max_pool_grad(
        self, grad: Array, winners: Array, x_shape: Shape, window: Window
    ) -> Array: ...

    @abstractmethod
    def avg_pool(self, x: Array, window: Window) -> Array: ...

    @abstractmethod
    def avg_pool_grad(self, grad: Array, x_shape: Shape, window: Window) -> Array: ...

    @abstractmethod
    def resample(self, x: Array, rows: SparseMatrix, columns: SparseMatrix) -> Array: ...

    # Fused kernels. Each default composes the primitives above, and so defines the result.

    def conv_block(
        self, x: Array, w: Array, bias: Array | None, block: ConvBlock
    ) -> tuple[Array, Array | None]:
        """Convolve, pool, activate. Gives the result and the pool's winners."""
        y, winners = self.conv2d(x, w, bias, block.window, block.groups), None
        if block.pool:
            y, winners = self.max_pool(y, block.pool)
        return self.map(block.activation.forward, y) if block.activation else y, winners

    def conv_then_map(
        self, x: Array, w: Array, bias: Array | None, window: Window, groups: int, *call: Any
    ) -> Array:
        """`map(formula, the convolution, *operands)`, where `call` is the formula and operands."""
        return self.map(call[0], self.conv2d(x, w, bias, window, groups), *call[1:])

    def conv_block_grads(
        self,
        grad: Array,
        y: Array,
        winners: Array | None,
        x: Array,
        w: Array,
        block: ConvBlock,
        needs: Sequence[bool],
    ) -> Sequence[Array | None]:
        """The gradients of `x`, `w` and the bias, at least where they are needed."""
        window, groups, activation, pool = block
        bias_grad: Array | None
        if activation and needs[2]:
            grad, bias_grad = self.map_and_sum(twice(activation.backward), 1, grad, y)
        else:
            grad = self.map(activation.backward, grad, y) if activation else grad
            bias_grad = self.bias_grad(grad) if needs[2] else None
        if pool and winners is not None:
            grad = self.max_pool_grad(grad, winners, window.output_shape(x.shape, w.shape[3]), pool)
        return (
            self.conv2d_input_grad(grad, w, x.shape, window, groups) if needs[0] else None,
            self.conv2d_weight_grad(grad, x, window, groups) if needs[1] else None,
            bias_grad,
        )
