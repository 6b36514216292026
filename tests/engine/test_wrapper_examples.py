"""The wrapper in plain scripts, each in a process of its own as a user runs it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"
STARTED_TOO_EARLY = """
import sys
sys.modules["tensorflow"] = None  # Keras would spend seconds importing it
import keras
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, kernel_initializer="zeros")])
from tensor_parallel_keras import TensorParallelKeras
TensorParallelKeras(model, 2)
"""


def python(*arguments):
    settings = ("XLA_FLAGS", "JAX_NUM_CPU_DEVICES", "KERAS_X64_MODE")
    env = {name: value for name, value in os.environ.items() if name not in settings}
    env.update(KERAS_BACKEND="jax", CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize(
    ("name", "says"),
    [
        pytest.param("basic", "256  64×128", marks=pytest.mark.needs("jax", "tensorflow")),
        pytest.param("jax_devices", str([(250, 64)] * 4), marks=pytest.mark.needs("jax")),
        pytest.param("tensorflow", "so tensorflow is used", marks=pytest.mark.needs("tensorflow")),
    ],
    ids=["basic", "jax_devices", "tensorflow"],
)
@pytest.mark.slow
def test_example_agrees_with_one_device(name, says):
    run = python(EXAMPLES / f"wrapper_{name}.py")
    assert run.returncode == 0, run.stderr
    assert "agrees with one device" in run.stdout
    assert says in run.stdout + run.stderr


@pytest.mark.needs("jax")
def test_a_runtime_that_has_started_gets_the_line_to_add():
    last_line = python("-c", STARTED_TOO_EARLY).stderr.splitlines()[-1]
    assert last_line.startswith("RuntimeError: world_size=2, but jax has 1 cpu device")
    assert last_line.endswith('jax.config.update("jax_num_cpu_devices", 2)')
