"""Every task in Keras on TensorFlow. Steps are compiled graphs, as they are inside `fit`."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf
from keras import layers as kl
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from benchmarks import newer_ops
from benchmarks.networks import (
    Array,
    Bypass,
    Conv,
    ConvTranspose,
    Dense,
    Dropout,
    Gate,
    GroupNorm,
    Layers,
    Network,
    Pool,
    ReflectPad,
    Residual,
    Upsample,
)
from benchmarks.tasks import Job, Settings, Task

version = f"{keras.__version__} on TensorFlow {tf.__version__}"

FUNCTIONS = SimpleNamespace(
    **{name: getattr(tf.math, name) for name in ("exp", "log", "sqrt", "tanh", "sigmoid")},
    relu=tf.nn.relu,
    softmax=tf.nn.softmax,
    sum=tf.reduce_sum,
    mean=tf.reduce_mean,
    max=tf.reduce_max,
    where=tf.where,
    maximum=tf.maximum,
    minimum=tf.minimum,
    clip=tf.clip_by_value,
    min=tf.reduce_min,
    var=tf.math.reduce_variance,
    std=tf.math.reduce_std,
    softmax_along=tf.nn.softmax,
    log_softmax_along=tf.nn.log_softmax,
    split=tf.split,
    mae=lambda a, b: tf.reduce_mean(tf.abs(a - b)),
    cross_entropy=lambda z, y: tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(y, z)),
)


def configure(settings: Settings) -> None:
    # TensorFlow's own threads flush subnormals.
    tf.config.threading.set_intra_op_parallelism_threads(settings.threads)
    tf.config.threading.set_inter_op_parallelism_threads(settings.threads)


class GroupedConv2D(kl.Conv2D):
    """A convolution per group. Keras's own goes through XLA, which on a CPU is far slower."""

    def convolution_op(self, inputs: Any, kernel: Any) -> Any:
        parts = (tf.split(whole, self.groups, -1) for whole in (inputs, kernel))
        return tf.concat(list(map(super().convolution_op, *parts)), -1)


def padded(x: Any, padding: int, span: int, stride: int, value: float = 0) -> tuple[Any, str]:
    """The input and Keras's padding mode for it: its own "same" where that means the same."""
    if padding and stride == 1 and span == 2 * padding + 1:
        return x, "same"
    if padding:
        edges = ((0, 0), (padding, padding), (padding, padding), (0, 0))
        x = keras.ops.pad(x, edges, constant_values=value)
    return x, "valid"


def apply(layers: Layers, x: Any, made: list[keras.Layer]) -> Any:
    """Apply `layers` to the symbolic x, and list them in `made` in the order of their weights."""
    for layer in layers:
        match layer:
            case Conv(filters, size, stride, padding, dilation, groups, bias):
                x, mode = padded(x, padding, dilation * (size - 1) + 1, stride)
                options = {"padding": mode, "dilation_rate": dilation, "use_bias": bias}
                if 1 < groups == filters == x.shape[-1]:
                    made.append(kl.DepthwiseConv2D(size, stride, **options))
                else:
                    conv = GroupedConv2D if groups > 1 else kl.Conv2D
                    made.append(conv(filters, size, stride, groups=groups, **options))
            case Pool(kind, size, stride, padding):
                x, mode = padded(x, padding, size, stride, -float("inf"))
                pool = kl.MaxPooling2D if kind == "max" else kl.AveragePooling2D
                made.append(pool(size, stride, mode))
            case Dense(units):
                made.append(kl.Dense(units, kernel_initializer="zeros"))
            case Dropout(rate):
                made.append(kl.Dropout(rate))
            case Residual(main, shortcut):
                x = apply(main, x, made) + apply(shortcut, x, made)
                made.append(kl.ReLU())
            case Bypass(main):
                x = apply(main, x, made) + x
                continue
            case Gate(inner):
                x = x * apply(inner, kl.GlobalAveragePooling2D(keepdims=True)(x), made)
                continue
            case "batch_norm":
                made.append(kl.BatchNormalization(momentum=0.9, epsilon=1e-5))
            case "flatten":
                made.append(kl.Flatten())
            case "global_pool":
                made.append(kl.GlobalAveragePooling2D())
            case "global_max_pool":
                made.append(kl.GlobalMaxPooling2D())
            case ConvTranspose(filters, size, stride, padding):
                made.append(kl.Conv2DTranspose(filters, size, stride))
                if padding:
                    x = made[-1](x)
                    made.append(kl.Cropping2D(padding))
            case Upsample(scale, mode):
                made.append(kl.UpSampling2D(scale, interpolation=mode))
            case ReflectPad(n):
                made.append(
                    kl.Lambda(
                        partial(tf.pad, paddings=[[0, 0], [n, n], [n, n], [0, 0]], mode="REFLECT")
                    )
                )
            case GroupNorm(groups):
                made.append(kl.GroupNormalization(groups, epsilon=1e-5))
            case "layer_norm":
                made.append(kl.LayerNormalization(epsilon=1e-5))
            case "leaky_relu":
                made.append(kl.LeakyReLU(0.01))
            case str():
                made.append(kl.Activation(layer))
        x = made[-1](x)
    return x


def build(task: Task) -> tuple[keras.Model, list[keras.Variable]]:
    made: list[keras.Layer] = []
    inputs = keras.Input(task.network.input_shape)
    model = keras.Model(inputs, apply(task.network.layers, inputs, made))
    variables = [variable for layer in made for variable in layer.trainable_weights]
    assign(variables, task.weights)
    return model, variables


def assign(variables: list[keras.Variable], weights: list[Array]) -> None:
    for variable, values in zip(variables, weights):
        variable.assign(values.reshape(variable.shape))  # depthwise: (h, w, channels, 1)


class RMSprop(keras.optimizers.RMSprop):
    """Keras's rule with epsilon outside the root, as in minidl and PyTorch, at the same cost."""

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        velocity = self._velocities[self._get_variable_index(variable)]
        self.assign(velocity, self.rho * velocity + (1 - self.rho) * tf.square(gradient))
        self.assign_sub(variable, learning_rate * gradient / (tf.sqrt(velocity) + self.epsilon))


def optimizer_and_loss(network: Network) -> tuple[keras.Optimizer, keras.Loss]:
    if network.optimizer == "rprop":
        raise NotImplementedError("Keras has no Rprop")
    optimizer = {
        "sgd": lambda: keras.optimizers.SGD(network.lr),
        "momentum": lambda: keras.optimizers.SGD(network.lr, momentum=0.9),
        # Keras adds epsilon before the bias correction. This makes the first steps equal.
        "adam": lambda: keras.optimizers.Adam(network.lr, epsilon=1e-8 * 0.001**0.5),
        "rmsprop": lambda: RMSprop(network.lr),
    }[network.optimizer]()
    loss = {
        "cross_entropy": keras.losses.SparseCategoricalCrossentropy,
        "binary_cross_entropy": keras.losses.BinaryCrossentropy,
    }[network.loss](from_logits=True)
    return optimizer, loss


def train(task: Task, settings: Settings) -> Job:
    optimizer, loss_of = optimizer_and_loss(task.network)
    (model, variables), weights = build(task), task.weights
    optimizer.build(variables)
    batches = [(tf.constant(x), tf.constant(y)) for x, y in task.batches]

    @tf.function(autograph=False)
    def step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = loss_of(y, model(x, training=True))
        optimizer.apply(tape.gradient(loss, variables), variables)
        return loss

    return Job(
        lambda i: step(*batches[i % len(batches)]),
        lambda loss: [float(loss), *(variable.numpy() for variable in variables)],
        lambda: assign(variables, weights),
    )


def infer(task: Task, settings: Settings) -> Job:
    model, _ = build(task)
    batches = [tf.constant(x) for x, _ in task.batches]
    traced = tf.function(lambda x: [model(x, training=False)], autograph=False)
    graph = traced.get_concrete_function(batches[0])
    if settings.tuned:  # constant weights let TensorFlow fold BatchNorm and pack filters once
        graph = convert_variables_to_constants_v2(graph)
    return Job(lambda i: graph(batches[i % len(batches)]), lambda out: [out[0].numpy()])


def differentiate(function: Callable[..., Any], arrays: Any, variables: list[Any]) -> Job:
    """Time `function` on all arrays but the last, and its gradients given the last."""
    *inputs, grad = map(tf.constant, arrays)

    @tf.function(autograph=False)
    def step(inputs: list[tf.Tensor], grad: tf.Tensor) -> list[tf.Tensor]:
        floats = [x for x in inputs if x.dtype.is_floating]
        with tf.GradientTape() as tape:
            tape.watch(floats)
            y = function(*inputs)
        return [y, *(g for g in tape.gradient(y, floats + variables, grad) if g is not None)]

    graph = step.get_concrete_function(inputs, grad)
    return Job(lambda _: graph(inputs, grad), lambda out: [x.numpy() for x in out])


def layer(task: Task, settings: Settings) -> Job:
    model, variables = build(task)
    return differentiate(lambda x: model(x, training=True), task.batches[0], variables)


def expression(task: Task, settings: Settings) -> Job:
    function = newer_ops.expression(task.expression)
    return differentiate(lambda a, b: function(FUNCTIONS, a, b), task.batches[0], [])


def fitting(task: Task, data: Callable[[], dict[str, Any]]) -> Job:
    model, variables = build(task)
    optimizer, loss = optimizer_and_loss(task.network)
    model.compile(optimizer, loss, metrics=["accuracy"])
    return Job(
        lambda _: model.fit(**data(), epochs=task.epochs, verbose=0),
        lambda _: [],
        lambda: assign(variables, task.weights),
    )


def fit_arrays(task: Task, settings: Settings) -> Job:
    x, y = task.batches[0]
    return fitting(task, lambda: {"x": x, "y": y, "batch_size": task.batch_size})


def image_folder(task: Task, **options: Any) -> Any:
    size = task.network.input_shape[:2]
    return keras.utils.image_dataset_from_directory(
        task.folder, image_size=size, batch_size=task.batch_size, verbose=False, **options
    )


def fit_folder(task: Task, settings: Settings) -> Job:
    def ready(images: Any) -> Any:
        images = images.map(lambda x, y: (x / 255, y))
        return images.cache().prefetch(tf.data.AUTOTUNE) if settings.tuned else images

    def data() -> dict[str, Any]:
        if not task.held_out:
            return {"x": ready(image_folder(task)), "shuffle": False}  # the folder shuffles itself
        parts = image_folder(task, validation_split=task.held_out, subset="both", seed=0)
        return {"x": ready(parts[0]), "validation_data": ready(parts[1]), "shuffle": False}

    return fitting(task, data)


def load_folder(task: Task, settings: Settings) -> Job:
    return Job(lambda _: sum(len(x) for x, _ in image_folder(task)), lambda count: [count])
