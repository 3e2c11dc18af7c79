"""The backend that the docs show, as a script defines it: where no other process can import it."""

import re

from tests.support.paths import ROOT


def documented_program():
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/engines.md").read_text(), re.DOTALL)
    return code


def documented_backend():
    names = {"__name__": "__main__"}
    exec(documented_program().partition("\nmodel = ")[0], names)
    return names["MyBackend"]
