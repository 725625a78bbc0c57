"""Conversion of the optimizers in `keras.optimizers`, and of the state that they save."""
