"""Ordinary use that could give a wrong answer in silence. Each gets the right one, or an error."""

import pytest

import minidl as md


@pytest.fixture(autouse=True)
def _plain_numpy():
    with md.use_backend("reference"):
        yield
