"""What docs/architecture.md says of adding a kind of subject."""

import re
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[1] / "docs" / "architecture.md"
IMPORTS = """
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
import numpy as np
from parity.core.arrays import eps_of
from parity.core.keys import Key
from parity.core.mesh import Mesh
from parity.core.sides import Experiment, GivenInputs
from parity.core.subject import Subject
from parity.subjects.functions.calling import FunctionReference, FunctionSide, cast
"""
CASES = """
import numpy as np
from kernels import Kernel

def case(factor):
    return Kernel(lambda x: x * x, lambda x: factor * x**2, np.linspace(0.5, 1.5, 8))
"""


@pytest.mark.needs("torch")
def test_a_new_kind_of_subject_needs_no_change_elsewhere(tmp_path):
    from modules_support import first, judging, passed

    code = "\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL))
    code = code.replace("parity.subjects.kernels.experiment:", "kernels:")
    (tmp_path / "kernels.py").write_text(IMPORTS + code)
    (tmp_path / "cases.py").write_text(CASES)
    with judging(tmp_path / "cases.py") as judge:
        assert passed(judge("case", factor=1)).id.endswith("-torch-kernel-1-float32-none-auto")
        assert first(judge("case", factor=1.0001)) == ("outputs", "y")
