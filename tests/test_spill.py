import multiprocessing
import os
import threading

import ml_dtypes
import numpy as np
import psutil
import pytest

from parity.core import spill
from parity.judge import scales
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


def test_stored_arrays_travel_without_being_copied(all_on_disk):
    values = spill.stored(awkward_values().items())
    values |= {"rows": values["strided"][7:], "turned": values["strided"].T, "new": np.ones(2**18)}
    ours, theirs = multiprocessing.Pipe()
    sender = threading.Thread(target=messages.send, args=(theirs, values))
    sender.start()
    found = messages.opened(messages.receive(ours))
    sender.join()
    assert_same(found, values)
    files = [os.fstat(spill.place_of(each["rows"])[0].descriptor) for each in (found, values)]
    assert os.path.samestat(*files)


def test_writing_to_a_writable_copy_changes_nothing_else_and_is_kept(all_on_disk):
    ones = spill.stored((index, np.ones(70_001)) for index in range(3))
    copies, others = spill.writable(ones | {3: np.ones(2**16)}), spill.writable(ones)
    for each in copies.values():
        each += 1
    del copies[1]  # it shares a page with each neighbour
    spill.release()
    assert [set(each) for each in copies.values()] == [{2}, {2}]
    assert all(set(each) == {1} for each in (*ones.values(), *others.values()))


def test_a_file_is_closed_with_its_arrays(all_on_disk):
    before = psutil.Process().num_fds()
    kept = spill.writable(spill.stored([(0, np.ones(2**16))]))
    assert psutil.Process().num_fds() == before + 1
    del kept
    assert psutil.Process().num_fds() == before


@pytest.mark.parametrize("shape", [(4000,), (200, 30), (20, 12, 16), (1, 50, 60)])
def test_scales_are_the_same_a_block_at_a_time(shape, monkeypatch):
    rng = np.random.default_rng(0)
    reference = rng.normal(size=shape).astype("float32")
    reference[..., 3] *= 1e-4
    reference[-1:] *= 1e-3
    reference.flat[[10, 2000, 2001]] = -1e9, np.inf, 0
    other = reference * (1 + rng.normal(size=shape) * 1e-3).astype("float32") + np.float32(1e-9)

    def figures():
        found = scales.Scales.of(reference)
        return found.distance(reference, other), found.least, found.each(reference).tolist()

    whole = figures()
    monkeypatch.setattr(scales, "CHUNK", 100)
    assert figures() == whole and whole[0].by_entry and (whole[0].by_slice or len(shape) == 1)
