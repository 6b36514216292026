"""The mesh on which `keras-model-parallel` runs a layout."""

import pytest

from parity.core.errors import Skip
from parity.core.jobs import Case, Job, Source
from parity.core.mesh import Mesh

pytestmark = pytest.mark.on_backends("jax")
BOTH = {".*kernel": ["batch", "model"]}


def placed(layout, mesh):
    from parity.adapters.layout_maps import from_layout

    case = Case("a.py", "a", "a", "a", Source("function", "a.py", "a"))
    return from_layout(layout, Job(case, "jax", "keras-model-parallel", mesh=mesh))


def test_a_layout_that_names_an_axis_of_size_one_gets_a_note():
    _, mesh = placed(BOTH, Mesh((4,)))
    assert mesh.sizes == {"batch": 1, "model": 4}
    assert "names 'batch', of size 1" in mesh.notes[0]
    assert not placed({".*kernel": [None, "model"]}, Mesh((4,)))[1].notes


def test_the_jobs_axes_take_the_layouts_names():
    _, mesh = placed({".*kernel": ["batch", "tp"]}, Mesh.named({"data": 2, "model": 3}))
    assert (mesh.sizes, mesh.notes) == ({"batch": 2, "tp": 3}, ())
    with pytest.raises(Skip, match="names the axis 'expert'"):
        placed({".*kernel": ["expert", "model"]}, Mesh.named({"data": 2, "model": 2}))


@pytest.mark.needs("keras_hub")
def test_keras_hubs_own_layout_is_made_on_the_jobs_mesh():
    from parity.frameworks.keras.hub import import_keras_hub

    make = import_keras_hub().models.GemmaBackbone.get_layout_map
    found, mesh = placed(make, Mesh.named({"data": 2, "model": 4}))
    table = found["token_embedding/embeddings"]
    assert (table.axes, tuple(table.device_mesh.shape)) == (("model", "batch"), (2, 4))
    assert not mesh.notes
