"""A torch script against its port to Keras, and the other way round."""

from pathlib import Path

import pytest

from parity.subjects.script.matching.names import Renaming

slow = pytest.mark.slow
with_hub = [slow, pytest.mark.needs("keras_hub", "transformers")]
PAIRS = {
    "attention": ("attention_torch.py", "attention_keras.py"),
    "convolution": ("convolution.py torch", "convolution.py keras"),
    "hub": ("with_transformers.py", "with_keras_hub.py"),
}
pytestmark = pytest.mark.needs("torch")


@pytest.fixture
def port(judge):
    def port(form):
        Path("form.txt").write_text(form)
        pair, *words = form.split()
        original, ported = (f"{{python}} {{here}}/ports/{each}" for each in PAIRS[pair])
        ported = f"KERAS_BACKEND={'jax' if 'jax' in words else 'torch'} {ported}"
        return judge(ported, original) if "reversed" in words else judge(original, ported)

    return port


@pytest.mark.parametrize(
    ("form", "layers"),
    [
        ("attention fresh", {"embed", "attn:0", "norm", "fc", "head", "output"}),
        pytest.param("attention adam", {"attn:0"}, marks=slow),
        pytest.param("attention reversed fresh", {"multi_head_attention"}, marks=slow),
        pytest.param("attention reversed adam", {"multi_head_attention"}, marks=slow),
        pytest.param("attention jax", {"attn:0"}, marks=[slow, pytest.mark.needs("jax")]),
        pytest.param("convolution", {"output"}, marks=slow),
        pytest.param("hub fresh", {"transformer.h.1.mlp.c_fc", "output:logits"}, marks=with_hub),
        pytest.param("hub llama", {"model.layers.1.self_attn:0"}, marks=with_hub),
        pytest.param("hub llama reversed fresh", {"output"}, marks=with_hub),
    ],
)
def test_a_right_port_passes(port, form, layers):
    result = port(form)
    assert result.status == "pass", result
    assert layers <= {each.name for each in result.tensors if each.check == "forward"}
    assert result.compared["gradient"][0] == result.compared["gradient"][1]
    assert "other meaning" not in {each.name for each in result.waivers}
    assert not result.split_fraction


@pytest.mark.parametrize(
    ("form", "check", "tensor"),
    [
        ("attention swap", "forward", "attn:0"),
        ("attention activation", "forward", "head"),
        pytest.param("attention epsilon", "forward", "norm", marks=slow),
        pytest.param("attention scale", "forward", "attn:0", marks=slow),
        pytest.param("attention untransposed", "forward", "attn:0", marks=slow),
        pytest.param("attention causal fresh", "forward", "attn:0", marks=slow),
        pytest.param("attention detached", "gradient", "embed.weight", marks=slow),
        pytest.param("attention reversed swap", "forward", "multi_head_attention", marks=slow),
        pytest.param("convolution mirrored", "forward", "4", marks=slow),
        pytest.param("hub swap", "forward", "transformer.h.1.attn.c_proj", marks=with_hub),
        pytest.param("hub activation", "forward", "transformer.h.1.mlp.c_proj", marks=with_hub),
        pytest.param(
            "hub llama epsilon", "forward", "model.layers.0.input_layernorm", marks=with_hub
        ),
        pytest.param(
            "hub llama wavelength", "forward", "model.layers.0.self_attn.o_proj", marks=with_hub
        ),
    ],
)
def test_a_planted_fault_fails_where_it_first_shows(port, form, check, tensor):
    result = port(form)
    first = result.first_divergence
    assert (result.status, first and (first.check, first.tensor)) == ("fail", (check, tensor)), (
        result
    )


@pytest.mark.parametrize(
    ("form", "said"),
    [
        pytest.param("attention fast", "its lr is 0.055", marks=slow),
        pytest.param("attention adam usual-epsilon", "before the bias correction", marks=slow),
    ],
)
def test_another_optimizer_fails_the_update_and_says_how(port, form, said):
    result = port(form)
    assert (result.status, result.first_divergence.check) == ("fail", "update"), result
    assert said in " ".join([result.message, *result.diagnosis])


def test_layers_that_are_nested_differently_are_paired_by_their_variables():
    renaming = Renaming(
        [
            ("block.attention.query.kernel", "h.0.attn.in_proj_weight"),
            ("block.attention.key.kernel", "h.0.attn.in_proj_weight"),
            ("block.attention.out.kernel", "h.0.attn.out_proj.weight"),
            ("block.up.kernel", "h.0.mlp.fc.weight"),
        ]
    )
    found = [renaming.of_module(each) for each in ("block", "block.attention", "block.up")]
    assert found == ["h.0", "h.0.attn", "h.0.mlp.fc"]
