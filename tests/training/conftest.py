import pytest

import minidl as md


@pytest.fixture(autouse=True)
def _plain_numpy():
    """These tests are about the loop, so only those that ask for `device` compile kernels."""
    with md.use_backend("reference"):
        yield
