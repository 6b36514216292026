"""All that is particular to TensorFlow."""
