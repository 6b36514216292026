"""Recurrent layers, their cells and their wrappers. Each kernel fuses several gates."""

import keras
from _catalogue_parts import WIDTH, chain, flags, sizes
from hypothesis import strategies as st
from keras import layers

import parity

STEPS = (3, WIDTH)
odd_units = [{"units": 13, "sequences": False}]
odd_filters = [{"filters": 3, "sequences": False}]


@parity.case(op="SimpleRNN", examples=odd_units, units=sizes, sequences=flags)
def simple_rnn(units=WIDTH, sequences=True):
    return chain(STEPS, layers.SimpleRNN(units, return_sequences=sequences))


@parity.case(
    op="GRU",
    examples=[*odd_units, {"reset_after": False}],
    units=sizes,
    sequences=flags,
    reset_after=flags,
)
def gru(units=8, sequences=True, reset_after=True):
    return chain(STEPS, layers.GRU(units, return_sequences=sequences, reset_after=reset_after))


@parity.case(
    op="LSTM",
    examples=[*odd_units, {"dropout": 0.25}],
    units=sizes,
    sequences=flags,
    dropout=st.sampled_from([0.0, 0.25]),
)
def lstm(units=8, sequences=True, dropout=0.0):
    layer = layers.LSTM(
        units, return_sequences=sequences, dropout=dropout, recurrent_dropout=dropout
    )
    return chain(STEPS, layer)


@parity.case(op="LSTM", examples=[{"units": 13, "backwards": True}], units=sizes, backwards=flags)
def masked_lstm(units=8, backwards=False):
    table = layers.Embedding(WIDTH, WIDTH, "random_normal", mask_zero=True)
    return chain((5,), table, layers.LSTM(units, go_backwards=backwards), dtype="int32")


@parity.case(
    op="SimpleRNNCell", examples=[{"units": 13, "unroll": True}], units=sizes, unroll=flags
)
def simple_rnn_cell(units=WIDTH, unroll=False):
    return chain(STEPS, layers.RNN(layers.SimpleRNNCell(units), unroll=unroll))


@parity.case(op="GRUCell", examples=[{"units": 13, "unroll": True}], units=sizes, unroll=flags)
def gru_cell(units=8, unroll=False):
    return chain(STEPS, layers.RNN(layers.GRUCell(units), unroll=unroll))


@parity.case(op="LSTMCell", examples=[{"units": 13, "unroll": True}], units=sizes, unroll=flags)
def lstm_cell(units=8, unroll=False):
    return chain(STEPS, layers.RNN(layers.LSTMCell(units), unroll=unroll))


@parity.case(op="StackedRNNCells", examples=[{"units": 13}], units=sizes)
def stacked_cells(units=8):
    cells = layers.StackedRNNCells([layers.GRUCell(units), layers.SimpleRNNCell(WIDTH)])
    return chain(STEPS, layers.RNN(cells))


@parity.case(op="RNN", examples=[{"units": 13}], units=sizes)
def rnn_with_state(units=WIDTH):
    """The first state comes from a split layer, and the last is an output."""
    x, context = keras.Input(STEPS), keras.Input((WIDTH,))
    layer = layers.RNN(layers.SimpleRNNCell(units), return_sequences=True, return_state=True)
    outputs = layer(x, initial_state=layers.Dense(units)(context))
    return keras.Model([x, context], list(outputs))


@parity.case(
    op="Bidirectional",
    examples=[{"units": 13, "merge": "sum"}],
    units=sizes,
    merge=st.sampled_from(["concat", "sum", "mul", "ave"]),
)
def bidirectional(units=8, merge="concat"):
    return chain(STEPS, layers.Bidirectional(layers.GRU(units, return_sequences=True), merge))


@parity.case(op="TimeDistributed", examples=[{"units": 13}], units=sizes)
def time_distributed(units=WIDTH):
    return chain(STEPS, layers.TimeDistributed(layers.Dense(units, activation="tanh")))


@parity.case(op="ConvLSTM1D", examples=odd_filters, filters=st.integers(1, 8), sequences=flags)
def conv_lstm1d(filters=4, sequences=True):
    layer = layers.ConvLSTM1D(filters, 2, return_sequences=sequences)
    return chain((2, 4, WIDTH), layer)


@parity.case(op="ConvLSTM2D", examples=odd_filters, filters=st.integers(1, 8), sequences=flags)
def conv_lstm2d(filters=4, sequences=True):
    layer = layers.ConvLSTM2D(filters, 2, return_sequences=sequences)
    return chain((2, 3, 3, WIDTH), layer)


@parity.case(op="ConvLSTM3D", examples=odd_filters, filters=st.integers(1, 8), sequences=flags)
def conv_lstm3d(filters=4, sequences=True):
    layer = layers.ConvLSTM3D(filters, 2, return_sequences=sequences)
    return chain((2, 2, 2, 2, WIDTH), layer)
