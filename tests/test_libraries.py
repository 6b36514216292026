"""Which modules a worker keeps between cases, and what it imports."""

import contextlib
import os

import pytest

from parity.core.axes import installed_backends
from parity.core.jobs import Case, Job, Source
from parity.session.executor import Executor

LIBRARY = """
import sys

assert not hasattr(sys, "library_was_imported"), "like jaxlib, this can't be imported twice"
sys.library_was_imported = True
FACTOR = {factor}
"""
CASES = """
import sys, numpy as np, parity, helper, library.part

def case():
    helper.calls += 1
    assert helper.calls == 1, "the case's own helper kept its state"

    def candidate(t, world):
        assert not {"keras", "tensor_parallel_keras"} & set(sys.modules)
        return {"y": library.part.FACTOR * t["x"]}

    return parity.Pair({"x": np.linspace(0.5, 1.5, 8)}, lambda t: {"y": 2 * t["x"]}, candidate)
"""


@pytest.mark.parametrize("backend", installed_backends())
def test_a_library_on_pythonpath_is_imported_once_and_again_when_edited(
    backend, tmp_path, monkeypatch
):
    (tmp_path / "library").mkdir()
    (tmp_path / "library" / "__init__.py").touch()
    (part := tmp_path / "library" / "part.py").write_text(LIBRARY.format(factor=2))
    (tmp_path / "helper.py").write_text("calls = 0")
    (cases := tmp_path / "cases.py").write_text(CASES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    job = Job(
        Case("cases.py", "case", "case", "op", Source("function", str(cases), "case")), backend
    )
    with contextlib.closing(Executor()) as executor:
        results = [executor.run(job), executor.run(job)]
        part.write_text(LIBRARY.format(factor=2.5))
        results.append(executor.run(job))
    assert [each.status for each in results] == ["pass", "pass", "fail"], results


@pytest.mark.needs("torch")
def test_the_first_keras_model_of_a_worker_is_built_as_the_later_ones_are(tmp_path):
    (cases := tmp_path / "cases.py").write_text(
        "import random, keras\n"
        "def case():\n"
        "    shift = keras.layers.Rescaling(random.random(), float(keras.random.normal(())))\n"
        "    return keras.Sequential([keras.Input((8,)), keras.layers.Dense(8), shift])\n"
    )
    case = Case("cases.py", "case", "case", "op", Source("function", str(cases), "case"))
    with contextlib.closing(Executor()) as executor:
        first, second = (executor.run(Job(case, "torch", dtype="mixed_bfloat16")) for _ in range(2))
    assert first.status == "pass", str(first)
    assert first.tensors == second.tensors
