"""The probe for scripts that train with Keras' `fit` or `train_on_batch`, on any backend."""
