import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.conftest import on
from tests.test_layout import private_names
from tests.test_models import imagenet_weights

SCRIPT = Path(__file__).parents[2] / "examples" / "more" / "adversarial.py"


@pytest.mark.slow
@pytest.mark.parametrize("device", on("cpu", "gpu"), indirect=True)
def test_the_gradients_signs_change_the_answer_and_random_ones_do_not(
    device, tmp_path, monkeypatch
):
    imagenet_weights("resnet50")
    monkeypatch.setattr(sys, "argv", [SCRIPT.name, "--out", str(tmp_path), "--device", device])
    made = runpy.run_path(str(SCRIPT), run_name="__main__")
    before, noisy, fgsm, aimed = made["result"].names
    assert (before, noisy, aimed) == ("military uniform", "military uniform", "goldfish")
    assert fgsm != before
    assert np.abs(made["pictures"] - made["photo"]).max() == pytest.approx(2 / 255, abs=1e-6)
    with Image.open(tmp_path / "adversarial.png") as picture:
        assert len(picture.convert("L").getcolors()) > 20


def test_it_uses_only_public_names():
    assert not private_names(SCRIPT.read_text("utf-8"))
