"""`--layers`, and a timeout that is for silence."""

import json
import time

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from parity.core.errors import UsageError
from parity.loop.shortening import write_copy
from parity.processes.parent import progress
from parity.processes.worker import HungError, Worker


@pytest.fixture
def copy_of(tmp_path):
    """A model with 6 blocks, each in a file of its own and filled with its number."""
    config = {"num_hidden_layers": 6, "num_heads": 6, "layer_types": list("abcdef")}
    shards = {
        f"{n}.safetensors": {f"model.layers.{n}.experts.0.w": np.full(2, n)} for n in range(6)
    }
    shards["0.safetensors"] |= {"embed": np.full(2, 7), "vision.layers.0.w": np.full(2, 8)}
    for name, tensors in shards.items():
        save_file(tensors, tmp_path / name)
    index = {"weight_map": {key: name for name, tensors in shards.items() for key in tensors}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "config.json").write_text(json.dumps(config))

    def make(layers):
        (out := tmp_path / "out").mkdir()
        fetched = []
        write_copy(lambda name: fetched.append(name) or tmp_path / name, layers, out)
        weights = {k: v[0] for f in out.glob("*.safetensors") for k, v in load_file(f).items()}
        return json.loads((out / "config.json").read_text()), weights, fetched

    return make


def test_the_first_and_last_blocks_stay_and_no_other_is_fetched(copy_of):
    config, weights, fetched = copy_of(3)
    assert config == {"num_hidden_layers": 3, "num_heads": 6, "layer_types": ["a", "b", "f"]}
    blocks = {f"model.layers.{new}.experts.0.w": old for new, old in enumerate([0, 1, 5])}
    assert weights == {"embed": 7, "vision.layers.0.w": 8, **blocks}
    assert [name[0] for name in fetched if name[0].isdigit()] == ["0", "1", "5"]


def test_a_model_that_is_no_deeper_is_refused(copy_of):
    with pytest.raises(UsageError, match="only 6 blocks"):
        copy_of(6)


@pytest.mark.needs("torch")
def test_a_job_that_makes_progress_may_outlast_the_timeout():
    def work(reports):
        for _ in range(30):
            time.sleep(0.1)
            if reports:
                progress()
        return "done"

    worker = Worker("torch")
    try:
        assert worker.call(work, True, timeout=2) == "done"
        with pytest.raises(HungError):
            worker.call(work, False, timeout=2)
    finally:
        worker.stop()
