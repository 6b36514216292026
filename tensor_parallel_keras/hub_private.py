"""Importing this lets keras-hub 0.32 be imported: it wants two names that Keras 3.16 has moved."""

from keras.src import backend
from keras.src.backend.common import masking

for name in ("get_keras_mask", "set_keras_mask"):
    vars(backend).setdefault(name, getattr(masking, name))
