"""Tiny keras-hub architectures that are outside the catalogue, with random weights."""

import parity
from parity.frameworks.keras.hub import import_keras_hub

SIZES = {
    "vocabulary_size": 48,
    "num_layers": 2,
    "num_heads": 4,
    "hidden_dim": 24,
    "intermediate_dim": 48,
}


@parity.case(needs="keras_hub")
def whisper():
    lengths = {"max_encoder_sequence_length": 16, "max_decoder_sequence_length": 16}
    return import_keras_hub().models.WhisperBackbone(**SIZES, num_mels=8, **lengths)


@parity.case(needs="keras_hub")
def deberta():
    return import_keras_hub().models.DebertaV3Backbone(
        **SIZES, max_sequence_length=16, bucket_size=8
    )


@parity.case(needs="keras_hub")
def rwkv7():
    ranks = dict.fromkeys(("gate_lora", "mv_lora", "aaa_lora", "decay_lora"), 8)
    backbone = import_keras_hub().models.RWKV7Backbone
    return backbone(
        hidden_size=24, head_size=6, num_layers=2, vocabulary_size=48, intermediate_dim=48, **ranks
    )


@parity.case(needs="keras_hub")
def xlnet():
    return import_keras_hub().models.XLNetBackbone(**SIZES)


@parity.case(needs="keras_hub")
def clip():
    models = import_keras_hub().models
    sizes = {"hidden_dim": 24, "num_layers": 2, "num_heads": 4, "intermediate_dim": 48}
    vision = models.CLIPVisionEncoder(patch_size=4, image_shape=(8, 8, 3), **sizes)
    text = models.CLIPTextEncoder(
        vocabulary_size=48, embedding_dim=24, max_sequence_length=16, **sizes
    )
    return models.CLIPBackbone(vision, text, projection_dim=16)
