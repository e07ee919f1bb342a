"""A checkpoint is a model file, which `load` opens, with the rest of the run's state added."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from minidl.core.tensor import Tensor
from minidl.files import FilePath
from minidl.nn import Module
from minidl.runtime import randomness
from minidl.saving import pack, read_file, unpack, write_file
from minidl.saving.files import check_destination
from minidl.training.callbacks import Run
from minidl.training.history import History
from minidl_kernels import Array

VERSION = 2  # raise it with any change that an older release would misread; go on reading them all


class Checkpoint:
    """The file of one run. It resumes only under the `settings` with which it was written."""

    def __init__(self, path: FilePath, run: Run, settings: dict[str, Any]) -> None:
        self.path, self.run, self.first_lr = path, run, run.optimizer.lr
        self.settings = {**settings, "optimizer": type(run.optimizer).__name__}
        self.first_trainable = [weight.requires_grad for weight in run.model.parameters()]

    def open(self, resume: bool) -> None:
        exists = Path(self.path).expanduser().exists()
        optimizer, weights = self.run.optimizer, self.run.model.state().values()
        state = [w for w in optimizer.params if w.requires_grad] * len(optimizer.initial_state)
        check_destination(self.path, [*weights, *state])
        if exists and not resume:
            raise FileExistsError(f"{self.path} exists: pass resume=True, or choose another file")
        if exists:
            arrays, info = read_file(self.path)
            try:
                self._restore(arrays, info)
            except ValueError as error:
                raise ValueError(f"cannot resume from {self.path}: {error}") from None
            except (KeyError, TypeError, AttributeError, OverflowError):
                raise ValueError(f"cannot resume from {self.path}: it is inconsistent") from None

    def save(self) -> None:
        run, optimizer = self.run, self.run.optimizer
        arrays, info = pack(run.model)
        for index, state in enumerate(optimizer.state):
            slots = [state[name] for name in optimizer.initial_state if state]
            arrays |= {f"/optimizer/{index}/{n}": slot.numpy() for n, slot in enumerate(slots)}
        for prefix, callback in self._callbacks().items():
            arrays |= {prefix + name: values for name, values in callback.get_state().items()}
        info["checkpoint"] = {
            "version": VERSION,
            "settings": self.settings,
            "step": run.step,
            "order": run.order,
            "random": randomness.get_state(),
            "history": asdict(run.history),
            "first_lr": self.first_lr,
            "first_trainable": self.first_trainable,
            "lr": optimizer.lr,
            "optimizer_steps": optimizer.steps,
            "optimizer_weights": self._weight_names(),
        }
        write_file(self.path, arrays, info)

    def _restore(self, arrays: dict[str, Array], info: dict[str, Any]) -> None:
        """Everything is read and checked before anything is changed."""
        run, optimizer, saved = self.run, self.run.optimizer, self._checked(info)
        history, step, order = History(**saved["history"]), int(saved["step"]), int(saved["order"])
        if step != history.epochs * self.settings["steps_per_epoch"] or order < 0:
            raise ValueError("it is inconsistent")
        np.random.default_rng().bit_generator.state = saved["random"]
        steps = [abs(int(count)) for count in saved["optimizer_steps"]]
        state = self._optimizer_state(arrays, steps)
        if saved.get("optimizer_weights") not in (None, self._weight_names()):
            raise ValueError("its optimizer had the weights in another order, or other groups")
        # A rate other than the one that the run began with is meant; otherwise carry on.
        lr = float(saved["lr"]) if self.first_lr == saved["first_lr"] else self.first_lr
        if self.first_trainable != saved.get("first_trainable", self.first_trainable):
            _freeze_as(run.model, info)  # and so is other freezing
        unpack(arrays, info, into=run.model)
        run.history, run.step, run.order = history, step, order
        optimizer.state, optimizer.steps, optimizer.lr = state, steps, lr
        randomness.set_state(saved["random"])
        for prefix, callback in self._callbacks().items():
            if own := _under(prefix, arrays):
                callback.set_state(own)

    def _checked(self, info: dict[str, Any]) -> Any:
        if (saved := info.get("checkpoint")) is None:
            raise ValueError("it holds a model, but not the state of a run")
        if saved["version"] not in range(1, VERSION + 1):
            raise ValueError(f"its format is version {saved['version']!r:.20}: upgrade minidl")
        for name, value in self.settings.items():
            if (then := saved["settings"][name]) != value:
                raise ValueError(f"its run had {name} {then!r:.60}, and this has {value!r:.60}")
        return saved

    def _optimizer_state(
        self, arrays: dict[str, Array], steps: list[int]
    ) -> list[dict[str, Tensor]]:
        optimizer = self.run.optimizer
        if len(steps) != len(optimizer.params):
            raise ValueError(f"its optimizer had {len(steps)} weights, not {len(optimizer.params)}")
        state = []
        for index, (weight, count) in enumerate(zip(optimizer.params, steps)):
            slots = _under(f"/optimizer/{index}/", arrays)
            shapes = [weight.shape] * len(optimizer.initial_state) if count else []
            if [slot.shape for slot in slots.values()] != shapes:
                raise ValueError(f"its optimizer's state does not fit a weight of {weight.shape}")
            tensors = [Tensor(slots[str(n)], dtype=weight.dtype) for n in range(len(slots))]
            state.append(dict(zip(optimizer.initial_state, tensors)))
        return state

    def _weight_names(self) -> list[str | None]:
        """The optimizer's state goes by position, which grouping the weights changes."""
        names = {id(weight): name for name, weight in self.run.model.named_parameters().items()}
        return [names.get(id(weight)) for weight in self.run.optimizer.params]

    def _callbacks(self) -> dict[str, Any]:
        """By class and rank within it, so that adding another kind on resuming does no harm."""
        kinds = [type(callback).__name__ for callback in self.run.callbacks]
        return {
            f"/{kind}/{kinds[:index].count(kind)}/": callback
            for index, (kind, callback) in enumerate(zip(kinds, self.run.callbacks))
        }


def _freeze_as(model: Module, info: dict[str, Any]) -> None:
    """Make a file's description say of each part that it is frozen only if it is in `model`."""
    info["trainable"] = [name for name, w in model.named_parameters().items() if w.requires_grad]
    frozen = {name for name, module in model.named_modules() if module.frozen}
    for name, entry in info["modules"].items():
        entry["frozen"] = name in frozen


def _under(prefix: str, arrays: dict[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}
