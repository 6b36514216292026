"""keras-hub in new processes, where nothing has yet restored the names that it needs."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from parity.session.executor import Executor
from parity.session.selection.expand import jobs_for
from parity.session.selection.settings import Settings
from parity.session.selection.targets import cases_of

pytestmark = pytest.mark.needs("keras_hub", "torch")
EXPERTS = Path(__file__).parents[1] / "examples/engine_experts.py"
SAVES_A_TASK = """
import sys

sys.modules["tensorflow"] = sys.modules["jax"] = None  # only to save time

import tensor_parallel_keras
from keras_hub import models

tokenizer = models.GPT2Tokenizer({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}, ["a b"])
backbone = models.GPT2Backbone(20, 1, 2, 8, 16, max_sequence_length=16)
models.GPT2CausalLM(backbone, models.GPT2CausalLMPreprocessor(tokenizer)).save(sys.argv[1])
"""


@pytest.fixture(scope="module")
def passed():
    def run(target):
        cases = cases_of([target], executor, "torch")
        [job] = jobs_for(cases[:1], Settings(backend=("torch",), steps=1))
        result = executor.run(job)
        assert result.status == "pass", f"{result}\n{result.details}"
        return result

    with contextlib.closing(Executor(timeout=900)) as executor:
        yield run


@pytest.mark.slow
def test_a_user_of_the_engine_saves_a_task_and_the_harness_loads_it(passed, tmp_path):
    path = str(tmp_path / "task.keras")
    environment = os.environ | {"KERAS_BACKEND": "torch"}
    subprocess.run([sys.executable, "-c", SAVES_A_TASK, path], env=environment, check=True)
    assert "preprocessor is left out" in " ".join(passed(path).notes)


@pytest.mark.parametrize("name", ["mixtral", pytest.param("qwen_moe", marks=pytest.mark.slow)])
def test_a_mixture_of_experts_is_split_and_right(passed, name):
    assert passed(f"{EXPERTS}:{name}").split_fraction > 0.9


def test_keras_hub_may_be_what_first_imports_keras():
    def name():
        from parity.frameworks.keras.hub import import_keras_hub

        return import_keras_hub().__name__

    with contextlib.closing(Executor()) as executor:
        assert executor.call("torch", name) == "keras_hub"
