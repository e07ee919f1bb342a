"""The networks of a vision course, each small, written with no op of its own. Each must learn."""

import numpy as np
import pytest

import minidl as md
from minidl import nn, optim
from tests.arrays import leaf, normal

# A bright square in one of four corners, under noise.
LABELS = np.arange(16) % 4
MASKS = np.kron(np.eye(4)[LABELS].reshape(-1, 2, 2), np.pad(np.ones((4, 4)), 2)).astype(int)
IMAGES = (MASKS[..., None] + 0.1 * normal(16, 16, 16, 1)).astype(np.float32)


def conv(filters, size=3, activation="relu", **options):
    return nn.Conv2D(filters, size, padding="same", activation=activation, **options)


def normed(filters, size=3, activation=md.relu, **options):
    return nn.Sequential(conv(filters, size, None, **options), nn.BatchNorm(), activation)


class SqueezeExcite(nn.Module):
    def __init__(self, channels):
        self.gate = nn.Sequential(conv(2, 1, "silu"), conv(channels, 1, "sigmoid"))

    def forward(self, x):
        return x * self.gate(x.mean((1, 2), keepdims=True))


def inverted_residual(activation, *gate):
    depthwise = normed(16, 3, activation, groups=16)
    main = normed(16, 1, activation), depthwise, *gate, normed(8, 1, nn.Identity())
    return nn.Residual(nn.Sequential(*main))


def inception():
    pool = nn.Sequential(nn.MaxPool2D(3, stride=1, padding=1), conv(2, 1))
    wide = [nn.Sequential(conv(4, 1), conv(4, size)) for size in (3, 5)]
    return nn.Concatenate(conv(4, 1), *wide, pool)


def dense_layer():
    return nn.Concatenate(nn.Identity(), nn.Sequential(nn.BatchNorm(), md.relu, conv(4, 3, None)))


def convnext_block():
    main = conv(8, 7, None, groups=8), nn.LayerNorm(), nn.Dense(32, activation="gelu"), nn.Dense(8)
    return nn.Residual(nn.Sequential(*main))


BODIES = {
    "LeNet": lambda: [conv(6, 5, "tanh"), nn.AvgPool2D(2), conv(8, 5, "tanh"), nn.AvgPool2D(2)],
    "AlexNet": lambda: [conv(8, 5, stride=2), nn.MaxPool2D(3, stride=2), conv(8), nn.Dropout(0.2)],
    "VGG": lambda: [conv(8), conv(8), nn.MaxPool2D(2), conv(16), conv(16), nn.MaxPool2D(2)],
    "NiN": lambda: [conv(8, 5, stride=2), conv(8, 1), conv(8, 7), conv(8, 1), nn.GlobalAvgPool2D()],
    "GoogLeNet": lambda: [conv(8, stride=2), inception(), nn.MaxPool2D(2), inception()],
    "ResNet": lambda: [normed(8), nn.Residual(normed(8, 3, nn.Identity()), activation="relu")],
    "DenseNet": lambda: [conv(8), dense_layer(), dense_layer(), normed(8, 1), nn.AvgPool2D(2)],
    "MobileNetV2": lambda: [normed(8, 3, md.relu6, stride=2), inverted_residual(md.relu6)],
    "EfficientNet": lambda: [normed(8, stride=2), inverted_residual(md.silu, SqueezeExcite(16))],
    "ConvNeXt": lambda: [nn.Conv2D(8, 4, stride=4), nn.LayerNorm(), convnext_block()],
}


@pytest.fixture(autouse=True)
def _reference():
    with md.use_backend("reference"):  # compiles no kernel
        yield


def assert_learns(model, labels, x=IMAGES):
    model.build(x.shape[1:])
    history = md.fit(model, (x, labels), epochs=25, optimizer=optim.Adam(model.parameters(), 0.01))
    assert history.loss[-1] < history.loss[0] / 2


def descend(parameters, loss_of, steps=25, lr=0.01):
    optimizer, losses = optim.Adam(parameters, lr), []
    for _ in range(steps):
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("name", BODIES)
def test_a_classifier(name):
    assert_learns(nn.Sequential(*BODIES[name](), md.flatten, nn.Dense(4)), LABELS)


def decoder():
    start = nn.Dense(4 * 4 * 8), nn.Reshape(4, 4, 8), nn.GroupNorm(2), md.relu
    return nn.Sequential(
        *start,
        nn.ConvTranspose2D(8, 4, stride=2, padding=1, activation="relu"),
        nn.Upsample2D(2),
        conv(1, 3, None),
    )


def encoder(outputs):
    stages = [conv(8, 4, nn.LeakyReLU(0.2), stride=2) for _ in range(2)]
    return nn.Sequential(*stages, md.flatten, nn.Dense(outputs))


def test_an_autoencoder():
    assert_learns(nn.Sequential(encoder(4), decoder()), IMAGES)


def test_a_unet():
    assert_learns(md.models.unet(2, input_shape=(16, 16, 1), widths=(4, 8)), MASKS)


def test_the_two_halves_of_a_dcgan_step():
    generator, critic = decoder().build((5,)), encoder(1).build((16, 16, 1))
    noise, ones = md.Tensor(normal(16, 5)), np.ones(16)

    def critic_loss():
        real, fake = critic(IMAGES), critic(generator(noise).detach())
        return md.binary_cross_entropy(real, ones) + md.binary_cross_entropy(fake, 0 * ones)

    def generator_loss():
        return md.binary_cross_entropy(critic(generator(noise)), ones)

    for model, loss_of in (critic, critic_loss), (generator, generator_loss):
        losses = descend(model.parameters(), loss_of, 15)
        assert losses[-1] < losses[0] / 2


def test_style_transfer():
    features = nn.Sequential(conv(8), conv(8), input_shape=(16, 16, 1)).freeze()
    picture, content, style = leaf(IMAGES[:1]), features(IMAGES[:1]), features(normal(1, 16, 16, 1))

    def gram(maps):
        rows = maps.reshape(-1, 8)
        return rows.T @ rows / len(rows)

    def loss_of():
        maps, roughness = features(picture.clip(-3, 3)), md.mae(picture[:, 1:], picture[:, :-1])
        return md.mse(maps, content) + 1e3 * md.mse(gram(maps), gram(style)) + 0.01 * roughness

    losses = descend([picture], loss_of, lr=0.1)
    assert losses[-1] < losses[0] / 2


class Siamese(nn.Module):
    def __init__(self):
        self.embed, self.head = encoder(8), nn.Dense(1)

    def forward(self, a, b):
        return self.head(np.abs(self.embed(a) - self.embed(b)))


def test_a_siamese_network():
    others = np.roll(np.arange(16), 4) + np.arange(16) // 8  # half of them of the same class
    pairs, model = (IMAGES, IMAGES[others % 16]), Siamese().build((16, 16, 1), (16, 16, 1))
    same = (LABELS[others % 16] == LABELS).astype(int)
    history = md.fit(
        model, (pairs, same), epochs=25, optimizer=optim.AdamW(model.parameters(), 0.01)
    )
    assert history.loss[-1] < history.loss[0] / 2
