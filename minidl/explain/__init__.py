"""Look inside any model, without changing it. Results hold plain arrays, and `plot` themselves."""

from minidl.explain.drawing import Graph, graph
from minidl.explain.fields import Field, receptive_field
from minidl.explain.layers import (
    Sparsity,
    activations,
    filters,
    gradient_sizes,
    gradients,
    sparsity,
)
from minidl.explain.maps import excite, grad_cam, occlusion, saliency
from minidl.explain.page import write_page
from minidl.explain.results import ByLayer, Picture

__all__ = [
    "ByLayer",
    "Field",
    "Graph",
    "Picture",
    "Sparsity",
    "activations",
    "excite",
    "filters",
    "grad_cam",
    "gradient_sizes",
    "gradients",
    "graph",
    "occlusion",
    "receptive_field",
    "saliency",
    "sparsity",
    "write_page",
]
