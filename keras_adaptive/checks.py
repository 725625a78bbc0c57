"""Argument validators for optimizer constructors.

Each takes the argument's name and value. It returns the value as a built-in Python type, which
`get_config` can serialize, or raises `ValueError`.

Example:
    >>> import keras_adaptive as ka
    >>> ka.checks.fraction("beta", 0.9)
    0.9
    >>> ka.checks.fraction("beta", 1)
    Traceback (most recent call last):
    ValueError: `beta` must be a number in the range [0, 1). Received: beta=1
"""

import math
import numbers
from collections.abc import Callable, Collection
from typing import Any

import numpy as np


def number(name: str, value: Any, expected: str, predicate: Callable[[float], bool]) -> float:
    """Validate a finite real number that satisfies `predicate`, which `expected` describes."""
    if hasattr(value, "__array__") and np.ndim(value) == 0:
        value = np.asarray(value).item()
    is_real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_real and math.isfinite(value) and predicate(float(value))):
        raise ValueError(f"`{name}` must be {expected}. Received: {name}={value!r}")
    return float(value)


def positive(name: str, value: Any) -> float:
    """Validate a finite number > 0."""
    return number(name, value, "a number above 0", lambda x: x > 0)


def non_negative(name: str, value: Any) -> float:
    """Validate a finite number >= 0."""
    return number(name, value, "a number, 0 or more", lambda x: x >= 0)


def non_positive(name: str, value: Any) -> float:
    """Validate a finite number <= 0."""
    return number(name, value, "a number, 0 or less", lambda x: x <= 0)


def fraction(name: str, value: Any) -> float:
    """Validate a number in [0, 1), such as the decay rate of a moving average."""
    return number(name, value, "a number in the range [0, 1)", lambda x: 0 <= x < 1)


def integer(name: str, value: Any, minimum: int = 1) -> int:
    """Validate an integer >= `minimum`."""
    expected = f"an integer >= {minimum}"
    return int(number(name, value, expected, lambda x: x >= minimum and x.is_integer()))


def flag(name: str, value: Any) -> bool:
    """Validate a boolean."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"`{name}` must be True or False. Received: {name}={value!r}")
    return bool(value)


def choice[T](name: str, value: T, allowed: Collection[T]) -> T:
    """Validate that `value` is in `allowed`."""
    if value not in list(allowed):
        choices = ", ".join(map(repr, allowed))
        raise ValueError(f"`{name}` must be one of {choices}. Received: {name}={value!r}")
    return value


def optional[T](check: Callable[[str, Any], T], name: str, value: Any) -> T | None:
    """Accept None, and validate any other value with `check`."""
    return None if value is None else check(name, value)
