"""A user's class that is named like a built-in method."""

import keras

import keras_adaptive as ka
from keras_adaptive.engine import registry


def test_user_class_and_builtin_class_of_one_name_both_deserialize(monkeypatch):
    monkeypatch.setattr(registry, "_METHODS", ka.registered_methods())
    user_class = ka.register(type("Lion", (ka.SGD,), {"__module__": __name__}))
    assert ka.registered_methods()["lion"] is user_class
    # Existing files of a user's class have this name.
    assert keras.optimizers.serialize(user_class())["registered_name"] == "keras_adaptive>Lion"
    for method in (user_class, ka.Lion):
        assert type(keras.optimizers.deserialize(keras.optimizers.serialize(method()))) is method
