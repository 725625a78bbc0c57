"""`Auto`: its rule, and the choices that it makes for a model."""
