"""Fit a model, measure it, and put it to use."""

from minidl.training.callbacks import Callback, GradientNorms, Run
from minidl.training.evaluation import Evaluation, evaluate
from minidl.training.history import History
from minidl.training.loop import fit
from minidl.training.prediction import Prediction, predict
from minidl.training.profiling import Profile, profile
from minidl.training.schedules import cosine, step_decay
from minidl.training.summary import Summary, summary

__all__ = [
    "Callback",
    "Evaluation",
    "GradientNorms",
    "History",
    "Prediction",
    "Profile",
    "Run",
    "Summary",
    "cosine",
    "evaluate",
    "fit",
    "predict",
    "profile",
    "step_decay",
    "summary",
]
