"""Convolutions: plain, grouped, transposed, depthwise and separable."""

import keras
from _catalogue_parts import WIDTH, behind_dense, chain, sizes
from hypothesis import strategies as st
from keras import layers

import parity

LINE, IMAGE, VOLUME = (7, WIDTH), (5, 4, WIDTH), (3, 3, 3, WIDTH)

windows = {
    "kernel": st.integers(1, 3),
    "stride": st.integers(1, 2),
    "padding": st.sampled_from(["valid", "same"]),
}
multipliers = st.integers(1, 3)
strided = {"stride": 2, "padding": "same"}
odd_filters = [{"filters": 13, **strided}]


@parity.case(op="Conv1D", examples=odd_filters, filters=sizes, **windows)
def conv1d(filters=WIDTH, kernel=3, stride=1, padding="valid"):
    return chain(LINE, layers.Conv1D(filters, kernel, stride, padding))


@parity.case(op="Conv2D", examples=odd_filters, filters=sizes, **windows)
def conv2d(filters=WIDTH, kernel=3, stride=1, padding="valid"):
    return chain(IMAGE, layers.Conv2D(filters, kernel, stride, padding))


@parity.case(op="Conv3D", examples=odd_filters, filters=sizes, **windows)
def conv3d(filters=WIDTH, kernel=2, stride=1, padding="valid"):
    return chain(VOLUME, layers.Conv3D(filters, kernel, stride, padding))


@parity.case(op="Conv1DTranspose", examples=odd_filters, filters=sizes, **windows)
def conv1d_transpose(filters=WIDTH, kernel=3, stride=1, padding="valid"):
    return chain(LINE, layers.Conv1DTranspose(filters, kernel, stride, padding))


@parity.case(op="Conv2DTranspose", examples=odd_filters, filters=sizes, **windows)
def conv2d_transpose(filters=WIDTH, kernel=3, stride=1, padding="valid"):
    return chain(IMAGE, layers.Conv2DTranspose(filters, kernel, stride, padding))


@parity.case(op="Conv3DTranspose", examples=odd_filters, filters=sizes, **windows)
def conv3d_transpose(filters=WIDTH, kernel=2, stride=1, padding="valid"):
    return chain(VOLUME, layers.Conv3DTranspose(filters, kernel, stride, padding))


@parity.case(
    op="DepthwiseConv1D", examples=[{"multiplier": 3, **strided}], multiplier=multipliers, **windows
)
def depthwise_conv1d(multiplier=1, kernel=3, stride=1, padding="valid"):
    return chain(LINE, layers.DepthwiseConv1D(kernel, stride, padding, multiplier))


@parity.case(
    op="DepthwiseConv2D", examples=[{"multiplier": 3, **strided}], multiplier=multipliers, **windows
)
def depthwise_conv2d(multiplier=2, kernel=3, stride=1, padding="valid"):
    return chain(IMAGE, layers.DepthwiseConv2D(kernel, stride, padding, multiplier))


@parity.case(
    op="SeparableConv1D", examples=odd_filters, filters=sizes, multiplier=multipliers, **windows
)
def separable_conv1d(filters=WIDTH, multiplier=1, kernel=3, stride=1, padding="valid"):
    layer = layers.SeparableConv1D(filters, kernel, stride, padding, depth_multiplier=multiplier)
    return chain(LINE, layer)


@parity.case(
    op="SeparableConv2D", examples=odd_filters, filters=sizes, multiplier=multipliers, **windows
)
def separable_conv2d(filters=WIDTH, multiplier=2, kernel=3, stride=1, padding="valid"):
    layer = layers.SeparableConv2D(filters, kernel, stride, padding, depth_multiplier=multiplier)
    return chain(IMAGE, layer)


@parity.case(
    op="Grouped convolution",
    examples=[{"groups": 3, "per_group": 8}, {"groups": 24, "per_group": 1}],
    groups=st.sampled_from([2, 4, 6, 8, 24]),
    per_group=st.integers(1, 5),
)
def grouped_conv2d(groups=4, per_group=6):
    """A rank's filters must read the input channels of their own groups."""
    return chain(IMAGE, layers.Conv2D(groups * per_group, 3, groups=groups))


@parity.case(op="Conv1D", examples=[{"filters": 13}], filters=sizes, dilation=st.integers(1, 3))
def causal_conv1d_pair(filters=WIDTH, dilation=2):
    """The second can be split by input channel, and must then add its bias only once."""
    options = {"padding": "causal", "dilation_rate": dilation}
    first = layers.Conv1D(filters, 2, activation="tanh", **options)
    return chain(LINE, first, layers.Conv1D(WIDTH, 2, **options))


@parity.case(op="Conv2D", examples=[{"filters": 13}], filters=sizes)
def channels_first_conv2d(filters=WIDTH):
    return chain((WIDTH, 5, 4), layers.Conv2D(filters, 3, data_format="channels_first"))


@parity.case(
    op="STFTSpectrogram",
    examples=[{"channels": 13, "mode": "real"}, {"mode": "log"}],
    channels=sizes,
    mode=st.sampled_from(["psd", "log", "magnitude", "real", "imag"]),
)
def stft_spectrogram(channels=8, mode="psd"):
    """A convolution whose trainable kernels start as the Fourier basis."""
    refused = keras.config.dtype_policy().compute_dtype == "bfloat16"  # by the layer
    layer = layers.STFTSpectrogram(mode, 8, 4, dtype="float32" if refused else None)
    return behind_dense(channels, layer, outer=(16,))
