"""Time to a validation loss in plain `compile` and `fit`, where only the optimizer differs."""
