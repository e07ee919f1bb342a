"""What a model's outputs mean for a dataset: which loss fits, and which class each one picks."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from PIL import Image

from minidl import models
from minidl.data import ArrayDataset, Dataset, Preprocessing, transforms
from minidl.nn import Module, observe
from minidl.ops.losses import binary_cross_entropy, cross_entropy, each_against_the_rest, mse
from minidl.tensor import Tensor
from minidl_kernels import Array

Loss = Callable[[Tensor, Tensor], Tensor]


class Task(NamedTuple):
    loss: Loss
    classes: int | None  # None where accuracy means nothing, as in regression

    def score(self, output: Tensor, labels: Tensor) -> Tensor:
        loss = self.loss(output, labels)
        if not isinstance(loss, Tensor) or loss.size != 1:
            raise TypeError("the loss function must return a tensor of one number, the mean")
        return loss


def trial_output(model: Module, dataset: Dataset) -> Tensor:
    """The output for one sample. Getting it builds any layer that has no weights yet."""
    if not len(dataset):
        raise ValueError("the dataset has no samples")
    x = Tensor(dataset[0][0][None], device=model.device)
    x.preprocessing = dataset.preprocessing  # as a batch has it, for a pretrained model to read
    with model.evaluating(), observe(None):
        return run_model(model, x)


def run_model(model: Module, x: Tensor) -> Tensor:
    output = model(x)
    if not isinstance(output, Tensor) or output.shape[:1] != x.shape[:1]:
        raise TypeError("the model must return one tensor, with a row for each sample")
    return output


def width(output: Tensor) -> int:
    return output.shape[-1] if output.ndim > 1 else 1


def class_count(output: Tensor) -> int:
    """A single output tells two classes apart."""
    return max(2, width(output))


def last_function(output: Tensor) -> str | None:
    """Which of softmax and sigmoid made `output`; None for logits."""
    return output.probabilities.function if output.probabilities else None


def find_task(output: Tensor, dataset: Dataset, loss: Loss | None) -> Task:
    if loss is not None and not callable(loss):
        raise TypeError(f"loss must be a function, such as md.mse, not {loss!r}")
    labels, sigmoid = dataset.labels, last_function(output) == "sigmoid"
    binary = bool(((labels == 0) | (labels == 1)).all())
    if width(output) == 1:
        out_of_reach = sigmoid and not loss and bool(((labels < 0) | (labels > 1)).any())
        classifies = binary or out_of_reach or dataset.classes is not None  # its loss checks labels
        loss = loss or (binary_cross_entropy if classifies else mse)
        # Under another loss a plain output is no logit, so nothing says where its threshold is.
        return Task(loss, 2 if loss is binary_cross_entropy or (classifies and sigmoid) else None)
    if labels.shape[1:] == output.shape[1:]:
        one_hot = binary and bool((labels.sum(-1) == 1).all())
        if loss is None and last_function(output) == "softmax":
            loss = cross_entropy
        loss = loss or (
            cross_entropy if one_hot and not sigmoid else binary_cross_entropy if binary else mse
        )
        return Task(loss, width(output) if one_hot or loss is cross_entropy else None)
    numbers = labels[0].size * width(output) == output.size and bool((labels % 1 == 0).all())
    loss = loss or (each_against_the_rest if sigmoid and numbers else cross_entropy)
    return Task(loss, width(output) if numbers else None)


def picked_classes(output: Tensor) -> Array:
    """The class that each output stands for. It stays on the device."""
    if width(output) > 1:
        return output.array.argmax(-1).reshape(-1)  # type: ignore[no-any-return]
    return output.array.reshape(-1) > (0.5 if last_function(output) else 0)


def true_classes(labels: Array, output: Tensor) -> Array:
    if width(output) == 1:
        return labels.reshape(-1) > 0.5
    return (labels.argmax(-1) if labels.shape == output.shape else labels).reshape(-1)


def known_classes(model: Module, output: Tensor) -> list[Any] | None:
    """The model's classes, unless they belong to a head that has since been replaced."""
    if isinstance(model.classes, int):
        raise TypeError("a model's `classes` holds their names: keep a count under another name")
    return model.classes if len(model.classes or ()) == class_count(output) else None


def check_numbering(classes: Sequence[Any] | None, dataset: Dataset) -> None:
    """As text, "10" sorts before "2", so a model without classes could mean either numbering."""
    names = dataset.classes or []
    numbers = [str(number) for number in range(len(names))]
    if classes is None and names != numbers and set(names) == set(numbers):
        raise ValueError(
            "the classes are numbers sorted as text, and the model does not say how it numbers "
            f"them: set model.classes to list(range({len(names)})) if it learnt from integer "
            "labels, or else to its training dataset's classes"
        )


def match_classes(dataset: Dataset, classes: Sequence[Any] | None, output: Tensor) -> Dataset:
    """Number the dataset's classes as the model's outputs are numbered."""
    count, names = class_count(output), dataset.classes
    if classes is not None or names is None or len(names) == count:
        return dataset.with_classes(classes)
    numbers = [str(number) for number in range(count)]
    if set(names) <= set(numbers):
        return dataset.with_classes(numbers)
    raise ValueError(
        f"the model has {width(output)} output(s), but the data has {len(names)} classes"
    )


def check_scale(model: Module, expected: Preprocessing | None, dataset: Dataset) -> None:
    """Pictures on another scale than in training give confident nonsense."""
    if expected is None or any(isinstance(m, models.Normalize) for m in model.modules()):
        return  # that layer reads the scale from each batch
    if (given := dataset.preprocessing) and _normalizing(given) != _normalizing(expected):
        raise ValueError(
            f"the model is trained on pictures with {_normalizing(expected) or 'no Normalize'}, "
            f"but these have {_normalizing(given) or 'none'}: give them the same transform"
        )
    if too_bright(expected, dataset):
        raise ValueError(
            "these pixels look like 0..255, which the model was not trained on: pass files or "
            "Pillow images, or prepare each with model.preprocessing(picture)"
        )


def too_bright(preprocessing: Preprocessing, dataset: Dataset) -> bool:
    """Whether these are arrays with values far beyond any that `preprocessing` gives."""
    if not isinstance(dataset, ArrayDataset) or dataset.shape != preprocessing.shape:
        return False
    largest = dataset.x.max(initial=0)
    return bool(largest > 32 and largest > 32 * preprocessing(Image.new("L", (1, 1), 255)).max())


def _normalizing(preprocessing: Preprocessing) -> list[transforms.Normalize]:
    return [step for step in preprocessing.transform if isinstance(step, transforms.Normalize)]
