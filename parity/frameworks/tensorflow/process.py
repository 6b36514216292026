"""TensorFlow's global state: a `parity.frameworks.Process`."""

import tensorflow as tf

from parity.core.axes import MAX_WORLD_SIZE
from parity.core.devices import allows_tf32, device
from parity.frameworks.tensorflow import private


def configure() -> None:
    tf.get_logger().setLevel("ERROR")  # each new model is traced, which it takes for a mistake
    private.keep_strategies_apart()
    tf.config.experimental.enable_tensor_float_32_execution(allows_tf32())
    if device() == "cpu":
        tf.config.set_visible_devices([], "GPU")  # Apple's takes no notice of CUDA's variable
        devices = [tf.config.LogicalDeviceConfiguration()] * MAX_WORLD_SIZE
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0], devices
        )


def gpus() -> int:
    return len(tf.config.get_visible_devices("GPU"))


def can_fork() -> bool:
    return False


def settings() -> dict[str, object]:
    return {
        "eager": tf.config.functions_run_eagerly(),
        "tf32": tf.config.experimental.tensor_float_32_execution_enabled(),
        "jit": tf.config.optimizer.get_jit(),
        "grappler": tf.config.optimizer.get_experimental_options(),
        "strategy": tf.distribute.has_strategy(),
    }


def seed(seed: int) -> None:
    tf.random.set_seed(seed)


def clear() -> None:
    tf.compat.v1.reset_default_graph()
