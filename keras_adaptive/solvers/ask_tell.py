"""The solvers' ask-and-tell interface, whose state can be saved between observations."""

import dataclasses
import os
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from keras_adaptive import checks
from keras_adaptive.solvers.evaluation.session import Session
from keras_adaptive.solvers.problem import Goal, Problem, create_problem
from keras_adaptive.solvers.result import SolverResult
from keras_adaptive.solvers.study_file import Study, read_study, write_study

# A replayed point matches a saved one within this fraction of its magnitude or of the design's
# width, which allows for rounding differences between machines.
REPLAY_TOLERANCE = 1e-6


class _AskTellSolver:
    """A solver that is driven by calls of `ask` and `tell`."""

    _goals: tuple[Goal, ...]
    _pending_observations: list[Any]  # For the session's current batch of points.

    def __init__(self, problem: Problem) -> None:
        self._history: list[tuple[Any, Any]] = []
        self._start_search(problem)

    @property
    def done(self) -> bool:
        """Whether the search has ended."""
        return self._session.points is None

    @property
    def history(self) -> list[tuple[Any, Any]]:
        """Every `(x, observation)` so far."""
        return list(self._history)

    def ask(self) -> Any:
        """Return the next point to evaluate. It stays the same until `tell` is called.

        Raises:
            RuntimeError: The search has ended.
        """
        session = self._session
        if session.points is None:
            raise RuntimeError("The search has ended (`done` is True). Call `result()`.")
        point = session.points[len(self._pending_observations)]
        return point.reshape(session.shape).copy() if session.shape else point.item()

    def tell(self, reading: Any) -> None:
        """Record the observation at the point that `ask` returns.

        Args:
            reading: The observed value of the function.

        Raises:
            ReadingError: `reading` is NaN, not real, or of the wrong shape. The state is unchanged.
        """
        point, session, pending = self.ask(), self._session, self._pending_observations
        observation = session.validate_observation(reading, len(pending))
        self._history.append((np.asarray(point).tolist(), np.asarray(observation).tolist()))
        pending.append(observation)
        if session.points is not None and len(pending) == len(session.points):
            self._pending_observations = []
            session.submit_observations(pending)

    def result(self) -> SolverResult:
        """Return the current result. Its interval is that of the last completed stage."""
        result = dataclasses.replace(self._session.get_result(), nfev=len(self._history))
        if self.done or result.success:
            return result
        return dataclasses.replace(result, message="The search needs more observations.")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the arguments and the history as JSON.

        Args:
            path: The file, which is replaced atomically.
        """
        problem, estimate = self._session.problem, self._session.get_estimate().tolist()
        study = Study(problem, self._replay_start, self._imported_count, estimate, self._history)
        write_study(study, path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Restore a solver by replaying its saved observations.

        If the saved points differ from those that the solver requests, the search for a rare
        binary response continues from them. Any other search warns, keeps the history, and restarts
        from the saved estimate with the remaining steps.

        Args:
            path: A file that `save` wrote.

        Raises:
            ValueError: The file is malformed, from a later release, or from the other class.
        """
        try:
            study = read_study(path)
            checks.choice("goal", study.problem.goal.value, [goal.value for goal in cls._goals])
            solver = cls.__new__(cls)
            if not (
                solver._replay_study(study)
                or solver._replay_study(study, is_format_1=True)
                or solver._import_study(study)
            ):
                warnings.warn(
                    f"The points in {path} differ from those that this release requests. The "
                    "search restarts from the saved estimate with the remaining steps.",
                    stacklevel=2,
                )
                solver._restart_study(study)
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"Cannot load {path} as a {cls.__name__}: {error!r}") from error
        return solver

    def _start_search(
        self, problem: Problem, imported: Sequence[tuple[Any, Any]] = (), is_format_1: bool = False
    ) -> None:
        self._session = Session(problem, history=imported, is_format_1=is_format_1)
        self._replay_start = len(self._history)
        self._imported_count, self._pending_observations = len(imported), []
        self._history += imported

    def _replay_study(self, study: Study, is_format_1: bool = False) -> bool:
        """Replay the history of `study`. Return False at the first point that does not match."""
        self._history = study.history[: study.replay_start]
        imported_end = study.replay_start + study.imported_count
        imported = study.history[study.replay_start : imported_end]
        self._start_search(study.problem, imported, is_format_1)
        for point, observation in study.history[imported_end:]:
            tolerance = REPLAY_TOLERANCE * self._session.state.design_widths.min()
            if self.done or not np.allclose(
                np.ravel(self.ask()), np.ravel(point), rtol=REPLAY_TOLERANCE, atol=tolerance
            ):
                return False
            self.tell(observation)
        return True

    def _import_study(self, study: Study) -> bool:
        """Continue from the history of `study` as it is. Return False if the search cannot."""
        self._history = study.history[: study.replay_start]
        self._start_search(study.problem, study.history[study.replay_start :])
        return self._session.is_resumable_from_log

    def _restart_study(self, study: Study) -> None:
        problem = study.problem
        used_steps = (len(study.history) - self._replay_start) // problem.evaluations_per_step
        remaining_steps = max(problem.steps - used_steps, 1)
        self._history = study.history
        self._start_search(dataclasses.replace(problem, x0=study.estimate, steps=remaining_steps))


class RootFinder(_AskTellSolver):
    """Solves E[h(x)] = `target` like `find_root`, with the caller evaluating h.

    The same `seed` and observations give the same points as `find_root`.

    Args:
        x0: Initial point: a number, or an array of at most 1,000 entries.
        target: A number, or an array with the shape of `x0`. Defaults to 0.
        steps: Maximum number of observations. Defaults to 1000.
        seed: Seed of the solver's random choices. Defaults to None, a random seed.
        optimizer: A `RobbinsMonro` instance that sets the gains. Defaults to None, which
            estimates them.
        bounds: `(low, high)`, or one such pair per variable. Defaults to None, no bounds.
        confidence: Confidence level of the result's `interval`, in (0, 1). Defaults to 0.95.

    Example:
        >>> import numpy as np
        >>> import keras_adaptive as ka
        >>> rng = np.random.default_rng(0)
        >>> study = ka.RootFinder(0.0, target=6.0, steps=200, seed=0)
        >>> while not study.done:
        ...     study.tell(2 * study.ask() + rng.normal(scale=0.1))
        >>> round(study.result().x, 1)
        3.0

    References:
        Robbins and Monro, 1951. A Stochastic Approximation Method.
        https://doi.org/10.1214/aoms/1177729586
    """

    _goals = (Goal.ROOT,)

    def __init__(
        self,
        x0: Any,
        target: Any = 0.0,
        steps: int = 1000,
        seed: int | None = None,
        *,
        optimizer: Any = None,
        bounds: Any = None,
        confidence: float = 0.95,
    ) -> None:
        super().__init__(
            create_problem(Goal.ROOT, x0, optimizer, steps, seed, bounds, confidence, target)
        )


class Minimizer(_AskTellSolver):
    """Minimizes or maximizes E[f(x)] like `minimize`, with the caller evaluating f.

    The same `seed` and observations give the same points as `minimize` or `maximize`.

    Args:
        x0: Initial point: a number, or an array of at most 1,000 entries.
        optimizer: "spsa", "kieferwolfowitz", or an instance of either class that sets the gains.
            Defaults to None, which is "spsa".
        steps: Maximum number of steps. A step is two observations with SPSA, and two per
            variable with Kiefer-Wolfowitz. Defaults to 1000.
        seed: Seed of the solver's random choices. Defaults to None, a random seed.
        maximize: Whether to search for a maximum. Defaults to False.
        bounds: `(low, high)`, or one such pair per variable. Defaults to None, no bounds.
        confidence: Confidence level of the result's `interval`, in (0, 1). Defaults to 0.95.

    Example:
        >>> import numpy as np
        >>> import keras_adaptive as ka
        >>> rng = np.random.default_rng(0)
        >>> study = ka.Minimizer(0.0, steps=200, seed=0)
        >>> while not study.done:
        ...     study.tell((study.ask() - 3) ** 2 + rng.normal(scale=0.01))
        >>> round(study.result().x, 1)
        3.0

    References:
        Spall, 1992. Multivariate Stochastic Approximation Using a Simultaneous Perturbation
        Gradient Approximation. https://doi.org/10.1109/9.119632
    """

    _goals = (Goal.MINIMUM, Goal.MAXIMUM)

    def __init__(
        self,
        x0: Any,
        optimizer: Any = None,
        steps: int = 1000,
        seed: int | None = None,
        *,
        maximize: bool = False,
        bounds: Any = None,
        confidence: float = 0.95,
    ) -> None:
        goal = Goal.MAXIMUM if maximize else Goal.MINIMUM
        super().__init__(create_problem(goal, x0, optimizer, steps, seed, bounds, confidence))
