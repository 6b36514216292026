"""Every built-in optimizer, on a column/row pair whose last bias is replicated.

The learning rates are large, so that an update stands clear of the weights' rounding.
"""

from _catalogue_parts import WIDTH, chain, sizes
from hypothesis import strategies as st
from keras import layers, optimizers

import parity

# The three limits lie well below this model's gradients, so that they do clip.
OPTIONS = {
    "plain": {},
    "clipnorm": {"clipnorm": 0.05},
    "global_clipnorm": {"global_clipnorm": 0.05},
    "clipvalue": {"clipvalue": 0.01},
    "weight_decay": {"weight_decay": 0.5},
    "ema": {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 2},
    "accumulation": {"gradient_accumulation_steps": 2},
}
CLIPS = ["global_clipnorm", "clipnorm", "clipvalue"]

arguments = {"units": sizes, "option": st.sampled_from(list(OPTIONS))}


def examples(*options):
    return [{"units": 13}, *({"option": option} for option in options)]


def trained_by(optimizer, units):
    up = layers.Dense(units, activation="tanh", name="up")
    model = chain((WIDTH,), up, layers.Dense(WIDTH, name="down"))
    return parity.KerasModel(model, optimizer=optimizer)


@parity.case(
    op="SGD",
    examples=examples(*CLIPS[1:]),
    units=sizes,
    option=st.sampled_from(CLIPS),
)
def clipping(units=WIDTH, option="global_clipnorm"):
    """With SGD, since an adaptive optimizer would hide a wrong scale."""
    return trained_by(optimizers.SGD(1.0, **OPTIONS[option]), units)


@parity.case(op="SGD", examples=examples("weight_decay", "ema", "accumulation"), **arguments)
def sgd(units=WIDTH, option="plain"):
    return trained_by(optimizers.SGD(0.1, momentum=0.9, nesterov=True, **OPTIONS[option]), units)


@parity.case(op="Adam", examples=examples("global_clipnorm", "ema", "accumulation"), **arguments)
def adam(units=WIDTH, option="plain"):
    return trained_by(optimizers.Adam(0.01, amsgrad=True, **OPTIONS[option]), units)


@parity.case(op="AdamW", examples=examples("plain", "clipnorm"), **arguments)
def adamw(units=WIDTH, option="weight_decay"):
    return trained_by(optimizers.AdamW(0.01, **OPTIONS[option]), units)


@parity.case(op="Adamax", examples=examples("clipvalue"), **arguments)
def adamax(units=WIDTH, option="plain"):
    return trained_by(optimizers.Adamax(0.01, **OPTIONS[option]), units)


@parity.case(op="Nadam", examples=examples(), **arguments)
def nadam(units=WIDTH, option="plain"):
    return trained_by(optimizers.Nadam(0.01, **OPTIONS[option]), units)


@parity.case(op="ScheduleFreeAdamW", examples=examples("weight_decay"), **arguments)
def schedule_free_adamw(units=WIDTH, option="plain"):
    return trained_by(optimizers.ScheduleFreeAdamW(0.01, **OPTIONS[option]), units)


@parity.case(op="Adadelta", examples=examples(), **arguments)
def adadelta(units=WIDTH, option="plain"):
    return trained_by(optimizers.Adadelta(10.0, **OPTIONS[option]), units)


@parity.case(op="Adagrad", examples=examples(), **arguments)
def adagrad(units=WIDTH, option="plain"):
    return trained_by(optimizers.Adagrad(0.1, **OPTIONS[option]), units)


@parity.case(op="RMSprop", examples=examples("ema"), **arguments)
def rmsprop(units=WIDTH, option="plain"):
    return trained_by(
        optimizers.RMSprop(0.01, momentum=0.5, centered=True, **OPTIONS[option]), units
    )


@parity.case(op="Ftrl", examples=examples(), **arguments)
def ftrl(units=WIDTH, option="plain"):
    return trained_by(
        optimizers.Ftrl(0.1, l2_regularization_strength=0.01, **OPTIONS[option]), units
    )


@parity.case(op="Lion", examples=examples("weight_decay"), **arguments)
def lion(units=WIDTH, option="plain"):
    return trained_by(optimizers.Lion(0.01, **OPTIONS[option]), units)


@parity.case(op="Adafactor", examples=examples("weight_decay"), **arguments)
def adafactor(units=WIDTH, option="plain"):
    """Its slots are means over rows and over columns, one of which is split."""
    return trained_by(optimizers.Adafactor(0.1, **OPTIONS[option]), units)


@parity.case(op="Lamb", examples=examples("global_clipnorm"), **arguments)
def lamb(units=WIDTH, option="plain"):
    """The trust ratio takes norms of whole weights."""
    return trained_by(optimizers.Lamb(0.1, **OPTIONS[option]), units)


@parity.case(op="Muon", examples=examples("global_clipnorm"), **arguments)
def muon(units=WIDTH, option="plain"):
    """Orthogonalises each whole kernel's update."""
    return trained_by(optimizers.Muon(0.05, **OPTIONS[option]), units)


@parity.case(op="LossScaleOptimizer", examples=examples("global_clipnorm"), **arguments)
def loss_scale(units=WIDTH, option="plain"):
    inner = optimizers.SGD(0.5, **OPTIONS[option])
    return trained_by(optimizers.LossScaleOptimizer(inner, 256.0, dynamic_growth_steps=1), units)


@parity.case(op="MultiOptimizer", examples=examples("clipnorm"), **arguments)
def multi_optimizer(units=WIDTH, option="plain"):
    """Picks an optimizer by each variable's path, which the engine must therefore keep."""
    by_path = optimizers.OptimizerMap(optimizers.SGD(0.5, **OPTIONS[option]))
    by_path[".*up/kernel"] = optimizers.Adam(0.01)
    return trained_by(optimizers.MultiOptimizer(by_path), units)
