"""Runs a search in Python: validates observations, enforces the budget, and records the path."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from keras_adaptive.solvers.problem import Goal, Method, Problem
from keras_adaptive.solvers.result import ReadingError, SolverResult
from keras_adaptive.solvers.search import recursion
from keras_adaptive.solvers.search.assessment import assess_result
from keras_adaptive.solvers.search.minimum import MinimumSearch
from keras_adaptive.solvers.search.rare_event import get_event_levels
from keras_adaptive.solvers.search.recursion import Segment, SegmentSums
from keras_adaptive.solvers.search.root import RootSearch
from keras_adaptive.solvers.search.sampler import Requests
from keras_adaptive.solvers.search.state import DIVERGED_MESSAGE, SearchState, StopSearch
from keras_adaptive.solvers.statistics.observation_log import ObservationLog

# An iterate of this magnitude has diverged. It is still finite in float32.
MAX_ITERATE = 1e30


class Session:
    """One run of a solver: evaluate `points`, call `submit_observations`, and repeat.

    Attributes:
        points: The points to evaluate next, one per row, or None once the search has ended.
        is_resumable_from_log: Whether the search continues from the `history` argument, a list of
            earlier `(x, observation)`. Otherwise it ignores them.
    """

    def __init__(
        self,
        problem: Problem,
        chains: int | None = None,
        dtype: str = "float64",
        history: Sequence[tuple[Any, Any]] = (),
        is_format_1: bool = False,
    ) -> None:
        self.problem, self._chains = problem, chains
        self.state = SearchState(problem, chains or 1, float(np.finfo(dtype).eps), is_format_1)
        is_root = problem.goal == Goal.ROOT
        self._search = RootSearch(self.state) if is_root else MinimumSearch(self.state)
        # Cached, because they are used at every step.
        self.shape, self._observation_shape = problem.shape, problem.observation_shape
        self._evaluations_per_step = problem.evaluations_per_step
        self._target = problem.flatten(problem.target) if is_root else np.zeros(1)
        self._sign = -1.0 if problem.goal == Goal.MAXIMUM else 1.0

        self._chain_evaluation_count = 0  # Counts against the budget.
        self._total_evaluation_count = 0  # Summed over the chains.
        self._iterates = self.state.x + self.state.chain_offsets
        self._path, self._path_steps = [self._iterates], [0]
        self.is_resumable_from_log = self._import_history(history)
        self._batches = self._generate_batches()
        self.points: np.ndarray | None = np.empty((0, problem.dimension))
        self._resume_search(None)

    def solve_problem(self, function: Callable[[Any], Any]) -> SolverResult:
        """Evaluate `function` until the search ends, and return the result."""
        while self.points is not None:
            observations: list[Any] = []
            for point in self.points.reshape(-1, *self.shape):
                try:
                    observation = function(point.copy())
                except OverflowError:  # `math` raises where NumPy returns infinity.
                    observation = np.full(self._observation_shape, np.inf)
                observations.append(self.validate_observation(observation, len(observations)))
            self.submit_observations(observations)
        return self.get_result()

    def validate_observation(self, observation: Any, index: int) -> Any:
        """Return `observation`, made at `points[index]`, as floats, or raise `ReadingError`."""
        is_number = isinstance(observation, (float, bool, np.bool_)) and observation == observation
        if is_number and not self._observation_shape:
            return float(observation)
        values = _convert_to_floats(observation)
        if values is None:
            reason = f"is {observation!r}, not a real number"
        elif shape_mismatch := self._describe_shape_mismatch(values.shape):
            reason = shape_mismatch
        elif np.isnan(values).any():
            reason = "is NaN. If the function is undefined there, pass `bounds`"
        else:
            return values.reshape(self._observation_shape)
        assert self.points is not None
        raise self._create_error(self._chain_evaluation_count + index, self.points[index], reason)

    def submit_observations(self, observations: Any) -> None:
        """Pass one validated observation per row of `points` to the search."""
        values = np.asarray(observations, float).reshape(len(observations), -1)
        self._chain_evaluation_count += len(values)
        self._total_evaluation_count += len(values)
        values = self._sign * (values - self._target)
        self.state.log.add_evaluations(self._coordinates, values)
        self._resume_search(values)

    def get_result(self) -> SolverResult:
        """Return the current result, in the user's coordinates."""
        state, bounds = self.state, self.state.bounds
        with np.errstate(all="ignore"):
            assessment = assess_result(state)
            low, high = self._compute_interval(assessment.margins)
            x = bounds.map_to_domain(self._iterates)
            path = bounds.map_to_domain(np.array(self._path))
        path[0] = self.problem.flatten(self.problem.x0)
        mean = None
        if state.mean_observation is not None:
            mean = self._sign * state.mean_observation + self._target
            mean = mean.reshape(self._observation_shape)[()]
        shape = self.shape if self._chains is None else (self._chains, *self.shape)
        x, low, high = (array.reshape(shape) if shape else array.item() for array in (x, low, high))
        return SolverResult(
            x=x,
            interval=(low, high),
            success=assessment.success,
            message=assessment.message,
            fun=mean,
            nfev=self._total_evaluation_count,
            nit=self._path_steps[-1],
            path=path.reshape(-1, *shape),
            path_steps=np.array(self._path_steps),
        )

    def get_estimate(self) -> np.ndarray:
        """Return the first chain's iterate in the user's coordinates, without testing it."""
        return self.state.bounds.map_to_domain(self._iterates[0]).reshape(self.shape)

    def _import_history(self, history: Sequence[tuple[Any, Any]]) -> bool:
        """Charge `history` to the budget if it is that of a rare event, and return whether so."""
        state = self.state
        if not history or self.problem.goal != Goal.ROOT:
            return False
        points, values = (
            np.reshape(each, (len(history), -1)).astype(float)
            for each in zip(*history, strict=True)
        )
        state.log.add_evaluations(points, values - self._target)
        if not get_event_levels(state):
            state.log = ObservationLog(state.dimension, self.problem.component_count)
            return False
        self._chain_evaluation_count = self._total_evaluation_count = len(history)
        self._search.sampler.remaining -= len(history)
        self._path += list(points[:, None])
        self._path_steps += range(1, len(history) + 1)
        state.x = points[-1].copy()
        return True

    def _compute_interval(self, margins: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        bounds = self.state.bounds
        low, high = self._iterates - margins[0], self._iterates + margins[1]
        # A reflecting map is not monotonic, so an extreme value may be at a boundary.
        boundaries = [np.clip(boundary, low, high) for boundary in bounds.boundaries]
        candidates = bounds.map_to_domain(np.stack([low, high, self._iterates, *boundaries]))
        return (
            np.where(np.isfinite(margins[0]), candidates.min(axis=0), bounds.low),
            np.where(np.isfinite(margins[1]), candidates.max(axis=0), bounds.high),
        )

    def _describe_shape_mismatch(self, shape: tuple[int, ...]) -> str | None:
        """Return None if `shape` is valid. Any shape of size 1 is valid for one component."""
        if shape == self._observation_shape or np.prod(shape) == len(self._target) == 1:
            return None
        return f"has shape {shape}; expected shape {self._observation_shape}"

    def _create_error(
        self, valid_count: int, point: np.ndarray | None, reason: str
    ) -> ReadingError:
        """Return the error for an invalid observation that follows `valid_count` valid ones."""
        step = valid_count // self._evaluations_per_step + 1
        self._extend_path(valid_count)
        location = "" if point is None else f", at x={point.reshape(self.shape)},"
        message = f"The observation at step {step}{location} {reason}."
        return ReadingError(message, step, self.get_result().path)

    def _extend_path(self, evaluation_count: int) -> None:
        """Extend the path to the last step that `evaluation_count` evaluations complete."""
        steps = range(self._path_steps[-1] + 1, evaluation_count // self._evaluations_per_step + 1)
        if steps:
            self._path += [self._path[-1]] * (len(steps) - 1) + [self._iterates]
            self._path_steps += steps

    def _stop_at_divergence(self) -> None:
        """Stop the search at the last finite iterates."""
        self.state.x = self._iterates.mean(axis=0)
        self.state.stop_with_failure(DIVERGED_MESSAGE)

    def _run_segment(self, segment: Segment) -> Requests[SegmentSums]:
        """Run `segment`, yielding the points of one step at a time."""
        dimension, method = self.state.dimension, self.problem.gains.method
        is_root, is_simultaneous = method == Method.ROBBINS_MONRO, method == Method.SPSA
        sums = SegmentSums(np.zeros((1, dimension)), 0.0, 0.0, 0.0)
        directions, x = np.eye(dimension)[None], segment.start + sums.displacement
        for t in range(segment.completed_steps + 1, segment.completed_steps + segment.steps + 1):
            if is_root:
                estimate = yield x
            else:
                if is_simultaneous:  # Rademacher directions.
                    directions = np.sign(self.state.rng.random((1, 1, dimension)) - 1 / 2)
                points = x + recursion.compute_perturbations(np, segment, t, directions)[0]
                values = yield points
                self._search.sampler.record_step(points, values)
                estimate = recursion.estimate_gradient(np, segment, t, directions, values[None])
            sums = recursion.apply_step(np, segment, sums, t, estimate)
            x = segment.start + sums.displacement
            if not (np.abs(x).max() < MAX_ITERATE and np.isfinite(estimate).all()):
                self._stop_at_divergence()
            self._iterates = x
            self._extend_path(self._chain_evaluation_count)
        return sums

    def _generate_batches(self) -> Requests[None]:
        """Translate the search's requests into batches of points, until the budget is exhausted."""
        requests, response = self._search.generate_requests(), None
        while True:
            request = requests.send(response)
            self._iterates = self.state.x + self.state.chain_offsets
            self._extend_path(self._chain_evaluation_count)
            remaining = self._search.sampler.budget - self._chain_evaluation_count
            if remaining < (self._evaluations_per_step if isinstance(request, Segment) else 1):
                return
            if isinstance(request, Segment):
                response = yield from self._run_segment(request)
            else:
                response = yield request[:remaining]
                if len(response) < len(request):
                    return

    @np.errstate(all="ignore")  # The search tests for overflow explicitly.
    def _resume_search(self, observations: np.ndarray | None) -> None:
        try:
            self._coordinates = self._batches.send(observations)
            self.points = self.state.bounds.map_to_domain(self._coordinates)
        except (StopIteration, StopSearch):
            self.points = None
            self._iterates = self.state.x + self.state.chain_offsets
            # An incomplete last step counts as a step.
            self._extend_path(self._chain_evaluation_count + self._evaluations_per_step - 1)
            self._path[-1] = self._iterates


def _convert_to_floats(observation: Any) -> np.ndarray | None:
    """Return `observation` as a float array, or None if it is not real-valued."""
    try:
        values = np.asarray(observation)
        is_complex_or_text = values.dtype.kind in "cSU"
        return None if observation is None or is_complex_or_text else values.astype(float)
    except (TypeError, ValueError):
        return None
