"""Programs written for the CPU, whose model moves to the GPU while the rest stays behind."""

import numpy as np
import pytest

import minidl as md
from minidl import nn, optim
from tests.arrays import assert_close, normal

X, LABELS, TARGETS = normal(12, 4), np.arange(12) % 3, normal(12, 3)


def network(device, *last):
    md.seed(0)
    return nn.Sequential(nn.Dense(5), nn.Dense(3), *last, input_shape=(4,)).to(device)


def assert_fits_as_on_the_cpu(make, labels, **options):
    def losses(device):
        return md.fit(make(device), (X, labels), batch_size=2, epochs=2, **options).loss

    with md.use_backend("reference"):
        expected = losses("cpu")
    assert_close(losses("cuda"), expected)


def test_labels_come_to_the_gpu_from_either_side(cuda):
    output, labels = network("cuda")(X), md.Tensor(TARGETS)
    for a, b in (output, labels), (labels, output):
        assert md.mse(a, b).device == (a < b).device == "cuda"
        assert_close(md.mse(a, b), np.mean((a.numpy() - b.numpy()) ** 2))
        assert ((a < b).numpy() == (a.numpy() < b.numpy())).all()


@pytest.mark.parametrize(
    ("loss", "capture"),
    [
        (lambda output, y: md.mse(y, output), True),
        (lambda output, y: abs(output - y.to(output.device)).mean(), True),
        (lambda output, y: md.mse(output.to("cpu"), y), None),
    ],
    ids=["labels first", "moved labels", "on the host"],
)
def test_fit_with_a_loss_of_ones_own(cuda, loss, capture):
    assert_fits_as_on_the_cpu(network, TARGETS, loss=loss, capture=capture)


def test_sigmoids_with_class_numbers_can_be_captured(cuda):
    assert_fits_as_on_the_cpu(lambda device: network(device, nn.Sigmoid()), LABELS, capture=True)


def test_a_function_of_ones_own_can_be_captured(cuda):
    class Cube(md.Function):
        def forward(self, x):
            self.x = x
            return x**3

        def backward(self, grad):
            return grad * 3 * self.x**2

    assert_fits_as_on_the_cpu(
        network, TARGETS, loss=lambda z, y: md.mse(Cube()(z), y), capture=True
    )


@pytest.mark.parametrize("shape", [None, (4,)])
def test_a_new_model_is_where_its_layers_are(cuda, shape):
    def with_a_new_head(device):
        return nn.Sequential(network(device)[:-1], nn.Dense(3), input_shape=shape)

    assert_fits_as_on_the_cpu(with_a_new_head, LABELS)
    unbuilt = nn.Sequential(nn.Flatten(), nn.Dense(3).to("cuda"), input_shape=shape)
    assert unbuilt(X).device == "cuda"


def test_a_slice_follows_the_model_that_it_is_part_of(cuda):
    model = network("cpu")
    part = model[:1]
    assert part(X).device == "cpu"
    model.to("cuda")
    assert part(X).device == "cuda"


def test_a_module_may_name_its_device_before_moving_there(cuda):
    class Net(nn.Module):
        def __init__(self, device):
            self.device, self.layers = device, network("cpu")
            self.to(self.device)

    assert {weight.device for weight in Net("cuda").parameters()} == {"cuda"}


def test_gradients_move_with_their_weights(cuda):
    model = network("cpu")
    md.cross_entropy(model(X), LABELS).backward()
    expected = model[0].weight.numpy() - model[0].weight.grad.numpy()
    optim.SGD(model.to("cuda").parameters(), 1).step()
    assert_close(model[0].weight, expected)


def test_gradcheck_brings_arrays_to_the_gpu(cuda):
    assert md.gradcheck(network("cuda"), X[:2], samples=2)
    assert md.gradcheck(md.dense, X[:2], md.Tensor(normal(4, 3), device="cuda"), samples=2)


@pytest.mark.accel
def test_the_range_of_bare_pixels_is_checked_and_says_why_it_stops_a_capture(cuda):
    layers = md.models.Normalize([0.5], [0.2]), nn.Flatten(), nn.Dense(3)
    model, pixels = nn.Sequential(*layers).to("cuda"), np.ones((12, 2, 2, 1))
    with pytest.raises(ValueError, match=r"pixels in 0\.\.1, not 255"):
        md.fit(model, (255 * pixels, LABELS))
    with pytest.raises(md.CaptureError, match=r"bare pixels .* preprocessing.* to be checked"):
        md.fit(model, (pixels, LABELS), batch_size=2, capture=True)
    known = md.data.as_dataset((pixels, LABELS), preprocessing=md.data.Preprocessing((2, 2), "L"))
    assert np.isfinite(md.fit(model, known, batch_size=2, capture=True).loss).all()
