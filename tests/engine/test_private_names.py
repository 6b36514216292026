"""Fails when a private name that the engine relies on has moved.

One that is read raises where it is used. These are the ones that would fail in silence: those
that are set, dropped, or read with a default.
"""

import pytest


@pytest.mark.on_backends
def test_keras_still_has_the_names_that_are_set_or_dropped():
    from engine_models import keras, mlp

    from tensor_parallel_keras import keras_private as private

    model = mlp()
    assert private.graph_inputs(model) is model.inputs[0]
    optimizer = keras.optimizers.SGD()
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    assert optimizer._exclude_from_weight_decay == set()
    model.compile(optimizer, "mse")
    assert {
        *private._COMPILED,
        *private._FUNCTIONS,
        *("_compile_config", "_compiled_trainable_state", "_outbound_nodes", "_remat_mode"),
        *("_losses", "_loss_ids", "_losses_override", "_trainable", "_call_has_training_arg"),
        *("_convert_input_args", "_allow_non_tensor_positional_args"),
    } <= set(vars(model))
    assert {"_value", "_layout"} <= set(vars(model.weights[0]))
    assert callable(private.saving_lib.is_memory_sufficient)
    assert callable(model.weights[0]._direct_assign)


@pytest.mark.on_backends("jax")
def test_a_jax_tracer_still_knows_its_operands():
    import jax

    from tensor_parallel_keras.runtimes.jax import private

    def check(x):
        (operand,) = private.operands(jax.lax.sin(x))
        assert operand is x

    jax.eval_shape(check, 1.0)
