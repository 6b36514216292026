import multiprocessing
import threading

import ml_dtypes
import numpy as np
import psutil
import pytest

from parity.core import spill
from parity.judge.floors import distance
from parity.processes import messages


@pytest.fixture
def all_on_disk(monkeypatch):
    monkeypatch.setattr(spill, "IN_MEMORY", 0)


def awkward_values():
    rng = np.random.default_rng(0)
    return {
        "odd length": rng.integers(255, size=2**20 + 1).astype(np.uint8),
        "transposed": rng.normal(size=(600, 500)).T,
        "strided": rng.normal(size=(600, 1000))[:, ::2],
        "bfloat16": rng.normal(size=(1024, 1024)).astype(ml_dtypes.bfloat16),
        "mask": rng.random(2**20) < 0.5,
        "scalar": np.array(3.0),
        "empty": np.zeros((0, 4)),
        "none": None,
    }


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        np.testing.assert_array_equal(found[name], value, strict=True)


def test_stored_arrays_keep_their_values_and_order(all_on_disk):
    found = spill.stored(awkward_values().items())
    spill.release()
    assert_same(found, awkward_values())
    assert not found["transposed"].flags.writeable and found["transposed"].flags.aligned


def test_a_small_group_stays_in_memory():
    values = awkward_values()
    assert all(spill.stored(values.items())[name] is values[name] for name in values)


def test_stored_arrays_leave_memory_after_use(all_on_disk):
    before = psutil.Process().memory_info().rss
    arrays = spill.stored((index, np.ones(2**19)) for index in range(64))  # 256 MiB
    assert [distance(each).largest for each in arrays.values()] == [1.0] * 64
    assert psutil.Process().memory_info().rss - before < 64 * 2**20


def test_large_arrays_travel_whole(all_on_disk):
    ours, theirs = multiprocessing.Pipe()
    sender = threading.Thread(target=messages.send, args=(theirs, awkward_values()))
    sender.start()
    assert_same(messages.opened(messages.receive(ours)), awkward_values())
    sender.join()


def test_a_full_disk_is_an_error_and_not_a_short_array(all_on_disk, monkeypatch):
    monkeypatch.setattr(spill.tempfile, "TemporaryFile", lambda **_: open("/dev/full", "wb", 0))  # noqa: SIM115
    with pytest.raises(OSError, match="No space"):
        spill.stored([("last", np.ones(2**16))])
