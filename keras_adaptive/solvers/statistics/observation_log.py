"""All observations of a search, from which its result is inferred."""

from typing import NamedTuple

import numpy as np

from keras_adaptive.solvers.statistics.sample import MAX_OBSERVATION


class Observations(NamedTuple):
    """Rows that each summarize one or more evaluations at nearly the same point.

    Attributes:
        points: The mean point, with one column per variable.
        means: The mean observation, with one column per component.
        counts: The number of evaluations.
        sums_of_squares: The sum of squared deviations from `means`.
    """

    points: np.ndarray
    means: np.ndarray
    counts: np.ndarray
    sums_of_squares: np.ndarray

    def select_rows(self, selection: np.ndarray) -> "Observations":
        """Return the rows that a boolean mask or an array of indices selects."""
        return Observations(*(column[selection] for column in self))

    def select_within(self, radius: float) -> "Observations":
        """Return the rows whose points are within `radius` of the origin."""
        return self.select_rows(np.vecdot(self.points, self.points) < radius**2)


class ObservationLog:
    """An append-only record of points, in the search's coordinates, and their observations."""

    def __init__(self, dimension: int, component_count: int) -> None:
        points, values = np.empty((0, dimension)), np.empty((0, component_count))
        self._points, self._values = [points], [values]
        self._summaries = [Observations(points, values, np.empty(0), values)]

    def add_evaluations(self, points: np.ndarray, values: np.ndarray) -> None:
        """Record one evaluation per row."""
        self._points.append(points)
        self._values.append(values)

    def add_summary(self, summary: Observations) -> None:
        """Record evaluations that a compiled loop has summed."""
        self._summaries.append(summary)

    def get_observations(self) -> Observations:
        """Return all rows, except those that overflowed."""
        points, values = self._merge_evaluations()
        rows = Observations(points, values, np.ones(len(points)), np.zeros(values.shape))
        rows = Observations(*map(np.concatenate, zip(rows, *self._summaries, strict=True)))
        return rows.select_rows(np.all(np.abs(rows.means) < MAX_OBSERVATION, axis=1))

    def get_binary_levels(self, component: int) -> tuple[float, float] | None:
        """Return the values of `component` if it has one negative and one positive value only."""
        values = self._merge_evaluations()[1][:, component]
        low, high = values.min(initial=0), values.max(initial=0)
        is_binary = low < 0 < high and np.all((values == low) | (values == high))
        return (float(low), float(high)) if is_binary else None

    def compute_binary_variances(self) -> np.ndarray:
        """Return each component's variance where its mean is 0 if it is binary, and otherwise 0."""
        components = range(self._values[0].shape[1])
        return -np.prod([self.get_binary_levels(index) or (0, 0) for index in components], axis=1)

    def _merge_evaluations(self) -> tuple[np.ndarray, np.ndarray]:
        if len(self._points) > 1:
            self._points = [np.concatenate(self._points)]
            self._values = [np.concatenate(self._values)]
        return self._points[0], self._values[0]
