"""Selection of variables by regular expressions on their paths."""

import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

_MAX_PATHS_IN_WARNING = 40


class PatternWarning(UserWarning):
    """A pattern in an option such as `parameter_groups` or `routes` affects no variable.

    Example:
        >>> import warnings
        >>> import keras
        >>> import keras_adaptive as ka
        >>> with warnings.catch_warnings(record=True, action="always") as caught:
        ...     ka.SGD(exclude_from_decay=["head"]).build([keras.Variable(1.0, name="body")])
        >>> caught[0].category is ka.PatternWarning
        True
    """


def validate_list(name: str, patterns: Any) -> list[str]:
    """Return the argument `name` as a list of regular expressions. One string is accepted."""
    if patterns is None:
        return []
    patterns = list(patterns) if isinstance(patterns, list | tuple | set) else [patterns]
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise ValueError(
                f"`{name}` takes regular expressions as strings. Received: {name}={patterns!r}"
            )
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(
                f"`{name}`: {pattern!r} is not a regular expression ({error}). "
                f"Received: {name}={patterns!r}"
            ) from None
    return patterns


def validate_mapping[T](name: str, mapping: Any, check: Callable[[str, Any], T]) -> dict[str, T]:
    """Return the argument `name` as a dict from regular expressions to values that pass `check`."""
    if mapping is None:
        return {}
    if not isinstance(mapping, Mapping):
        raise ValueError(f"`{name}` must be a dict of patterns. Received: {name}={mapping!r}")
    return {key: check(f"{name}[{key!r}]", mapping[key]) for key in validate_list(name, [*mapping])}


def find_first_match(patterns: Iterable[str], path: str) -> str | None:
    return next((pattern for pattern in patterns if re.search(pattern, path)), None)


def warn_unmatched(name: str, patterns: Iterable[str], paths: Sequence[str]) -> None:
    unmatched = [each for each in patterns if not any(re.search(each, path) for path in paths)]
    if unmatched:
        ellipsis = ", ..." if len(paths) > _MAX_PATHS_IN_WARNING else ""
        warnings.warn(
            f"`{name}`: {', '.join(map(repr, unmatched))} matches no trainable variable (is its "
            f"layer frozen?). The paths are: {', '.join(paths[:_MAX_PATHS_IN_WARNING])}{ellipsis}",
            PatternWarning,
            stacklevel=2,
        )


def restrict_to_name(name_pattern: str) -> str:
    """Return a path pattern that applies `name_pattern` to the last path component only."""
    return f"(?:{re.sub(r'^\^', '(?:^|/)', name_pattern)})(?=[^/]*$)"


def create_path_pattern(path: str) -> str:
    """Return a pattern that matches `path`, even if loading adds or removes a model prefix."""
    components = [re.escape(component) for component in path.split("/")]
    suffixes = [f"|^{'/'.join(components[start:])}$" for start in range(1, len(components) - 1)]
    return f"(?:^|/){'/'.join(components)}${''.join(suffixes)}"
