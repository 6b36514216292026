"""A Keras model as a subject: building it, feeding it, and running it as a side."""
