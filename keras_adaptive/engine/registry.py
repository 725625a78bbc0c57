"""The registry of methods by name."""

import keras

_PACKAGE = "keras_adaptive"
# Saved files name these built-in classes in `_PACKAGE`, as they do a user's classes. Any other
# built-in class is in `_BUILTIN_PACKAGE`, so that adding one cannot conflict with a user's.
_RESERVED_NAMES = frozenset(
    {"sgd", "momentum", "adagrad", "rmsprop", "adadelta", "adam", "adamw", "muon", "soap"}
    | {"schedulefreeadamw", "prodigy", "robbinsmonro", "kieferwolfowitz", "spsa", "sam"}
    | {"lossscaleoptimizer"}
)
_BUILTIN_PACKAGE = "keras_adaptive.methods"
_METHODS: dict[str, type] = {}


def register[T: type](method: T) -> T:
    """Class decorator that lets `.keras` files load a method, and lists it by its lowercase name.

    That name becomes a value of the trainer's `optimizer` setting. A class named like a built-in
    one, such as `Lion`, takes over that name, and saved files of either class still load as it.

    Raises:
        ValueError: If saved files use the name, ignoring case, for a built-in class such as `Adam`
            or `SGD`. The new class would replace the built-in one when they are loaded.

    Example:
        >>> import keras
        >>> import keras_adaptive as ka
        >>> @ka.register  # doctest: +SKIP
        ... class SignSGD(ka.Optimizer):
        ...     def rule(self, g, w, state, now):
        ...         return -now.rate * keras.ops.sign(g), {}
    """
    name = method.__name__
    is_builtin = method.__module__.startswith(f"{_PACKAGE}.")
    is_reserved = name.lower() in _RESERVED_NAMES
    if is_reserved and not is_builtin:
        raise ValueError(
            f"The name of a registered class must differ from the built-in {name.lower()!r}. "
            f"Rename the class. Received: method={method.__module__}.{name}"
        )
    _METHODS[name.lower()] = method
    package = _BUILTIN_PACKAGE if is_builtin and not is_reserved else _PACKAGE
    return keras.saving.register_keras_serializable(package=package)(method)


def registered_methods() -> dict[str, type]:
    """Return every registered optimizer class by its lowercase name.

    Example:
        >>> import keras_adaptive as ka
        >>> ka.registered_methods()["adamw"] is ka.AdamW
        True
    """
    return dict(_METHODS)
