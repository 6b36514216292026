import pytest


@pytest.mark.on_backends("torch")
def test_the_private_names_are_still_there():
    """Importing the module checks the names that it imports; these are the rest."""
    import inspect

    import keras
    import torch

    from tensor_parallel_keras.runtimes.torch import private

    source = inspect.getsource(keras.Model.make_train_function)
    assert "self._initialize_ddp()" in source
    assert "self._use_torch_compile()" in source

    layer = keras.layers.Dense(2, use_bias=False)
    layer.build((None, 2))
    value = torch.ones(2, 2)
    private.replace_value(layer.kernel, value)
    private.refresh_parameters(layer)
    assert layer.kernel.value is value
    assert next(layer.parameters()) is value
    assert private.version(value.add_(1)) == 1

    keras.random.normal(())
    assert isinstance(private.global_seed_generator(), keras.random.SeedGenerator)

    mesh = private.mesh_without_group("cpu", 2)
    assert private.shard_spec(mesh, 1, value).shape == (2, 2)
    assert private.simulated_local([value, value]).shape == (2, 2)
    assert not torch.distributed.is_initialized()
