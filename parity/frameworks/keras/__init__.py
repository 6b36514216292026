"""All that is particular to Keras, whichever backend it runs on."""
