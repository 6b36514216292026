"""Every op that the TensorFlow runtime gives to DTensor is right there, along every axis."""

import pytest

pytestmark = pytest.mark.on_backends("tensorflow")


def test_every_rule_gives_the_single_device_value_and_gradient():
    from tensorflow_operations import ACROSS_AXES, ELEMENTWISE, compare, untested

    ran = compare(ELEMENTWISE, axis=1, world_size=2)
    for axis, world_size in enumerate((2, 4, 3)):
        ran |= compare(ACROSS_AXES, axis, world_size)
    assert not untested(ran)


def test_sums_across_ranks_work_in_bfloat16():
    from tensorflow_operations import ACROSS_AXES, compare

    uses = {name: ACROSS_AXES[name] for name in ("mean", "max", "softmax", "einsum", "rows")}
    assert "Einsum" in compare(uses, axis=1, world_size=2, dtype="bfloat16", tolerance=2**-5)


def test_ops_without_a_rule_run_outside_dtensor():
    from tensorflow_operations import UNKNOWN, compare

    assert not compare(UNKNOWN, axis=2, world_size=2) & {"TopKV2", "Cumsum", "Where", "While"}
