"""Models that are defined by their `train_step`, for whichever backend is running."""

import keras
import numpy as np
from keras import layers, ops


def rows(count=8):
    return np.random.default_rng(0).random((count, 12), "float32")


def network(name, width, outputs):
    parts = [layers.Dense(16, "tanh", name="up"), layers.Dense(outputs, name="down")]
    return keras.Sequential([keras.Input((width,)), *parts], name=name)


def descend(optimizer, weights, loss_of):
    """One step on TensorFlow or torch. Returns the loss."""
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = loss_of()
        optimizer.apply(tape.gradient(loss, weights), weights)
        return loss
    import torch

    for each in weights:
        each.value.grad = None
    (loss := loss_of()).backward()
    with torch.no_grad():
        optimizer.apply([each.value.grad for each in weights], weights)
    return loss.detach()


class Vae(keras.Model):
    """No `call`, no targets, and noise from its own generator and from TensorFlow's."""

    def __init__(self):
        super().__init__(name="vae")
        self.encoder, self.decoder = network("encoder", 12, 4), network("decoder", 4, 12)
        self.seeds = keras.random.SeedGenerator(1)
        self.built = True

    def error(self, x):
        code = self.encoder(x)
        noise = keras.random.normal(ops.shape(code), dtype="float32", seed=self.seeds)
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            noise += ops.cast(tf.random.uniform(tf.shape(code), -1, 1), "float32")
        return ops.mean(ops.square(self.decoder(code + 0.1 * ops.cast(noise, code.dtype)) - x))

    def train_step(self, *args):
        if keras.backend.backend() == "jax":
            return self.stateless_step(*args)
        return {"loss": descend(self.optimizer, self.trainable_weights, lambda: self.error(*args))}

    def stateless_step(self, state, x):
        import jax

        trainable, others, slots, metrics = state

        def loss_of(values):
            variables = [*self.trainable_variables, *self.non_trainable_variables]
            with keras.StatelessScope(list(zip(variables, [*values, *others], strict=True))) as s:
                loss = self.error(x)
            return loss, [s.get_current_value(each) for each in self.non_trainable_variables]

        (loss, after), gradients = jax.value_and_grad(loss_of, has_aux=True)(trainable)
        trainable, slots = self.optimizer.stateless_apply(slots, gradients, trainable)
        return {"error": loss}, (trainable, after, slots, metrics)


class Gan(keras.Model):
    """Two optimizers, a `compile` of its own, and noise from Keras' global generator."""

    def __init__(self, seed=None):
        super().__init__(name="gan")
        self.generator, self.critic = network("generator", 4, 12), network("critic", 12, 2)
        self.seeds = None if seed is None else keras.random.SeedGenerator(seed)
        self.tracker = keras.metrics.Mean(name="g_loss")
        self.built = True

    def compile(self, d_optimizer, g_optimizer):
        super().compile()
        self.d_optimizer, self.g_optimizer = d_optimizer, g_optimizer

    def train_step(self, real):
        noise = keras.random.normal((ops.shape(real)[0], 4), dtype="float32", seed=self.seeds)

        def d_loss():
            fake = self.critic(self.generator(noise))
            return ops.mean(ops.softplus(fake)) + ops.mean(ops.softplus(-self.critic(real)))

        def g_loss():
            return ops.mean(ops.softplus(-self.critic(self.generator(noise))))

        first = descend(self.d_optimizer, self.critic.trainable_weights, d_loss)
        self.tracker(descend(self.g_optimizer, self.generator.trainable_weights, g_loss))
        return {"d_loss": first, "g_loss": self.tracker.result()}


def vae():
    model = Vae()
    model.compile("adam")
    return model


def gan(seed=None):
    model = Gan(seed)
    model.compile(keras.optimizers.Adam(0.01), keras.optimizers.SGD(0.1, momentum=0.9))
    return model
