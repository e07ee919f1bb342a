"""minidl info"""

import argparse
import platform
from importlib.metadata import version

from minidl.runtime.devices import DEVICES, backend_for
from minidl.terminal import format_table

PACKAGES = ("minidl", "numpy", "llvmlite", "pillow")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def run(args: argparse.Namespace) -> None:
    rows = [(name, version(name)) for name in PACKAGES]
    rows += [("python", platform.python_version()), ("system", platform.platform())]
    for device in DEVICES:
        try:
            rows += backend_for(device).describe().items()
        except (ValueError, OSError) as error:
            rows.append((device, f"not available: {error}"))
    print(format_table(rows, text_columns=2))
