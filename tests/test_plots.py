import io
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from minidl import plots

FORMULA = r"$\bad{$ 5"  # Matplotlib would fail to parse it
PICTURE = np.linspace(0, 1, 48).reshape(4, 4, 3)


def texts(labels):
    return [label.get_text() for label in labels]


@pytest.mark.parametrize(
    "plot",
    [
        lambda name: plots.curves({name: [1, np.nan]}, title=name, xlabel=name),
        lambda name: plots.confusion([[1, 0], [0, 0]], [name, "b"]),
        lambda name: plots.bars([1], [name]),
        lambda name: plots.probabilities([[0.2, 0.8]], [name, "b"], image=PICTURE),
        lambda name: plots.images([PICTURE], [name]),
        lambda name: plots.feature_maps({name: PICTURE}),
    ],
)
def test_figures_show_in_a_notebook_and_names_stay_text(plot):
    picture = Image.open(io.BytesIO(plot(FORMULA)._repr_png_()))
    assert picture.convert("L").getextrema()[0] < 128


def test_matplotlib_is_imported_late_and_pyplot_never(tmp_path):
    code = (
        "import sys, minidl; assert 'matplotlib' not in sys.modules; "
        "minidl.plots.bars([1]).savefig(sys.argv[1]); assert 'matplotlib.pyplot' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "bars.svg"], check=True)
    assert "<svg" in (tmp_path / "bars.svg").read_text()


def test_validation_curves_share_a_panel_with_training():
    history = {"loss": [3, 2], "accuracy": [0, 1], "val_loss": [4, 5], "val_accuracy": []}
    loss, accuracy = plots.curves(history).axes
    assert [line.get_xydata().tolist() for line in loss.lines] == [
        [[1, 3], [2, 2]],
        [[1, 4], [2, 5]],
    ]
    assert texts(loss.get_legend().texts) == ["training", "validation"]
    assert len(accuracy.lines) == 1


def test_confusion_has_the_true_class_down_the_side():
    (axes,) = plots.confusion([[0, 7], [0, 0]], ["a", "b"]).axes
    assert [(t.get_position(), t.get_text()) for t in axes.texts] == [((1, 0), "7")]
    assert (axes.get_ylabel(), texts(axes.get_yticklabels())) == ("true", ["a", "b"])


def test_probabilities_show_the_likeliest_first():
    (axes,) = plots.probabilities([0.1, 0.6, 0.3], "abc", top=2).axes
    assert (texts(axes.get_yticklabels()), texts(axes.texts)) == (["b", "c"], ["60.0%", "30.0%"])


def test_pictures_keep_their_brightness_unless_out_of_range():
    pictures = [[[0.25, 0.5]], np.array([[0, 51]], np.uint8), [[-2.0, 2.0]]]
    shown = [axes.images[0].get_array().tolist() for axes in plots.images(pictures).axes]
    assert shown == [[[0.25, 0.5]], [[0, 0.2]], [[0, 1]]]


def test_feature_maps_show_every_channel_and_the_share_of_zeros():
    maps = np.array([[[0, 5, 0], [2, 1, 0]]])
    gap = np.nan
    expected = [[0, 1, gap, 1, 0], [gap] * 5, [0, 0, gap, gap, gap]]
    np.testing.assert_array_equal(plots.mosaic(maps, columns=2), expected)
    (axes,) = plots.feature_maps({"conv": maps[None]}).axes
    assert axes.get_title("left") == "conv: 1x2x3, 50% zeros"


@pytest.mark.parametrize(
    ("plot", "message"),
    [
        (lambda: plots.curves({"loss": []}), "no values"),
        (lambda: plots.confusion([[1, 2]]), "square"),
        (lambda: plots.confusion([[1]], ["a", "b"]), "2 names"),
        (lambda: plots.images([PICTURE], ["a", "b"]), "2 captions"),
        (lambda: plots.images([np.ones((3, 8, 8))]), r"\(3, 8, 8\)"),
        (lambda: plots.probabilities(np.ones((2, 3))), "one row"),
        (lambda: plots.feature_maps({"conv": np.ones((2, 4, 4, 3))}), "one image"),
    ],
)
def test_bad_input_is_named(plot, message):
    with pytest.raises(ValueError, match=message):
        plot()
