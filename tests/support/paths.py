import os
from pathlib import Path

ROOT = Path(__file__).parents[2]
FORMATS = ROOT / "tests/formats"
SITE = ROOT / "tests/support/site"


def search_path(*folders):
    """A PYTHONPATH with those folders and the tests' `sitecustomize`."""
    return os.pathsep.join(map(str, [*folders, SITE]))
