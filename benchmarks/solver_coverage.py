"""Success rate of the solvers, and coverage of their 95% intervals among the successes.

    python -m benchmarks.solver_coverage [PATTERN] [--seeds N] [--compiled] [--out DIRECTORY]

Coverage is counted per variable. The development problems are of the kinds that the solvers were
tuned on. No held-out problem was used for that: whoever changes the solvers in response to one
must move it, and write a new one.
"""

import argparse
import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np
from scipy import stats

from benchmarks.common.results import add_output_argument, save_table
from keras_adaptive import SolverResult
from keras_adaptive.solvers.evaluation.compiled import CompiledSession
from keras_adaptive.solvers.evaluation.session import Session
from keras_adaptive.solvers.problem import Goal, create_problem

HEADER = ["Problem", "Steps", "Success", "Coverage", "Median error", "Median half-width"]
CONFIDENCE = 0.95
# Tuning used lower seeds.
FIRST_SEED = 1000
ROOT, MINIMUM = Goal.ROOT, Goal.MINIMUM
LOGISTIC_WEIGHTS = [1.0, -1.5, 0.5]


class Backend(NamedTuple):
    """NumPy or `keras.ops`, and its samplers, which take an optional shape."""

    xp: Any
    normal: Callable[..., Any]
    uniform: Callable[..., Any]


class Case(NamedTuple):
    """A problem. `evaluate` takes a point and a `Backend`. `solution` is None if there is none."""

    goal: Goal
    evaluate: Callable[[Any, Backend], Any]
    x0: Any
    solution: Any
    steps: int
    target: Any = 0.0


def add_noise(mean_function: Callable[[Any, Any], Any], std: float) -> Callable[..., Any]:
    """Return `mean_function(x, xp)` plus normal noise. A list is stacked into a vector."""

    def evaluate(x: Any, backend: Backend) -> Any:
        mean = mean_function(x, backend.xp)
        if isinstance(mean, list):
            return backend.xp.stack(mean) + std * backend.normal((len(mean),))
        return mean + std * backend.normal()

    return evaluate


def compute_pinball_loss(residual: Any, level: float, xp: Any) -> Any:
    return xp.maximum(level * residual, (level - 1) * residual)


def compute_expectile_score(residual: Any, level: float, xp: Any) -> Any:
    return xp.where(residual > 0, level, 1 - level) * residual


def compute_logistic(x: Any, xp: Any) -> Any:
    return (1 + xp.tanh(x / 2)) / 2


def compute_valley(x: Any, xp: Any, steepness: float) -> Any:
    return steepness * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


def sample_logistic_gradient(weights: Any, backend: Backend) -> Any:
    """Return the gradient of the logistic loss of one random example."""
    xp, row = backend.xp, backend.normal((len(LOGISTIC_WEIGHTS),))
    probability = compute_logistic(xp.sum(row * xp.array(LOGISTIC_WEIGHTS)), xp)
    label = xp.where(backend.uniform() < probability, 1.0, 0.0)
    return (compute_logistic(xp.sum(row * weights), xp) - label) * row


def create_lognormal_quantile(level: float, steps: int) -> Case:
    solution = math.exp(4 + 0.5 * stats.norm.ppf(level))
    return Case(ROOT, lambda x, b: b.xp.exp(4 + 0.5 * b.normal()) <= x, 1.0, solution, steps, level)


DEVELOPMENT_CASES = {
    "Lognormal quantile, 0.99": create_lognormal_quantile(0.99, 5000),
    "Lognormal quantile, 0.999": create_lognormal_quantile(0.999, 1000),
    "Pareto quantile, 0.98": Case(
        ROOT, lambda x, b: (1 - b.uniform()) ** -0.67 <= x, 1.0, 0.02**-0.67, 1500, 0.98
    ),
    "Root of x³": Case(ROOT, add_noise(lambda x, xp: (x - 1.3) ** 3, 0.1), 0.0, 1.3, 500),
    "Kinked root": Case(
        ROOT, add_noise(lambda x, xp: xp.maximum(x - 2, 10 * (x - 2)), 1), 0.0, 2, 100
    ),
    "Root, lognormal noise": Case(
        ROOT, lambda x, b: x - b.xp.exp(1.5 * b.normal()), 0.0, math.exp(1.125), 300
    ),
    "Flat root, 2 variables": Case(
        ROOT, add_noise(lambda x, xp: [(x[0] - 1) ** 3, x[1] - x[0] - 1], 0.3), [0, 0], [1, 2], 500
    ),
    "Quantile loss, 0.9": Case(
        MINIMUM,
        lambda x, b: compute_pinball_loss(5 + b.normal() - x, 0.9, b.xp),
        0.0,
        5 + stats.norm.ppf(0.9),
        200,
    ),
    "Kinked minimum": Case(
        MINIMUM, add_noise(lambda x, xp: xp.maximum(x - 2, 4 * (2 - x)), 0.5), 0.0, 2, 200
    ),
    "Curved valley": Case(
        MINIMUM, add_noise(partial(compute_valley, steepness=5), 0.1), [-1.2, 1], [1, 1], 800
    ),
    "No root: response below the target": Case(
        ROOT, lambda x, b: b.uniform() < 0.97 * compute_logistic(x - 3, b.xp), 1.0, None, 1000, 0.99
    ),
    "No root: asymptote, 2 variables": Case(
        ROOT, add_noise(lambda x, xp: [x[0] - 1, 1 - xp.tanh(x[1])], 0.3), [0, 0.5], None, 600
    ),
    "Root of x − sin x": Case(
        ROOT, add_noise(lambda x, xp: x - 4 - xp.sin(x - 4), 0.2), 1.0, 4, 300
    ),
    "Expectile, 0.95": Case(
        ROOT, lambda x, b: compute_expectile_score(b.normal() - x, 0.95, b.xp), 0.0, 1.140171, 400
    ),
    "Exponential valley": Case(
        MINIMUM,
        add_noise(lambda x, xp: 6 * (x[1] - xp.exp(x[0] / 2)) ** 2 + (x[0] - 1) ** 2, 0.1),
        [-1, 0.5],
        [1, math.exp(0.5)],
        300,
    ),
    "Logistic regression, 3 variables": Case(
        ROOT, sample_logistic_gradient, [0, 0, 0], LOGISTIC_WEIGHTS, 2000
    ),
}
HELD_OUT_CASES = {
    "Gumbel quantile, 0.99": Case(
        ROOT,
        lambda x, b: 30 - 4 * b.xp.log(-b.xp.log(b.uniform())) <= x,
        10.0,
        stats.gumbel_r.ppf(0.99, 30, 4),
        1500,
        0.99,
    ),
    "Probit dose, 0.001": Case(
        ROOT, lambda x, b: 7 + 0.8 * b.normal() < x, 9.0, stats.norm.ppf(0.001, 7, 0.8), 1200, 0.001
    ),
    "Chi-squared quantile, 0.9": Case(
        ROOT, lambda x, b: b.normal() ** 2 <= x, 0.5, stats.chi2.ppf(0.9, 1), 300, 0.9
    ),
    "Root of x − tanh x": Case(
        ROOT, add_noise(lambda x, xp: x + 3 - xp.tanh(x + 3), 0.1), 0.0, -3, 300
    ),
    "Mean excess of an exponential": Case(
        ROOT,
        lambda x, b: b.xp.maximum(-b.xp.log(1 - b.uniform()) - x, 0.0),
        0.5,
        math.log(10),
        500,
        0.1,
    ),
    "Kinked root, skewed noise": Case(
        ROOT, lambda x, b: b.xp.minimum(6 - x, 5 * (6 - x)) + b.normal() ** 2 - 1, 1.0, 6, 200
    ),
    "Root, Cauchy-like noise": Case(
        ROOT,
        lambda x, b: b.xp.arcsinh(x - 5) + 0.3 * b.normal() / (0.05 + b.xp.abs(b.normal())),
        0.0,
        5,
        200,
    ),
    "Kinked root, 2 variables": Case(
        ROOT,
        add_noise(
            lambda x, xp: [x[0] + x[1] + 0.7 * xp.abs(x[0] + x[1] - 1) - 1, x[0] - 2 * x[1] - 4],
            0.3,
        ),
        [0, 0],
        [2, -1],
        300,
    ),
    "Quantile loss, uniform, 0.2": Case(
        MINIMUM, lambda x, b: compute_pinball_loss(10 * b.uniform() - x, 0.2, b.xp), 6.0, 2, 200
    ),
    "Maximum of two parabolas": Case(
        MINIMUM, add_noise(lambda x, xp: xp.maximum(x**2, 3 * (x - 2) ** 2 - 2), 0.2), 3.0, 1, 150
    ),
    "Quartic and quadratic, rotated": Case(
        MINIMUM,
        add_noise(lambda x, xp: (x[0] + x[1] - 3) ** 4 + (x[0] - x[1] - 1) ** 2, 0.1),
        [0, 0],
        [2, 1],
        250,
    ),
    "Hyperbolic valley": Case(
        MINIMUM,
        add_noise(lambda x, xp: 5 * (x[1] - xp.sqrt(1 + x[0] ** 2)) ** 2 + (x[0] - 0.75) ** 2, 0.1),
        [-1, 0.5],
        [0.75, 1.25],
        250,
    ),
    "Logistic quantiles, 0.05 and 0.97": Case(
        ROOT,
        lambda x, b: 20 + 3 * b.xp.log(1 / b.uniform() - 1) <= x,
        [10, 10],
        stats.logistic.ppf([0.05, 0.97], 20, 3),
        1000,
        [0.05, 0.97],
    ),
    "No root: mixed asymptote, 2 variables": Case(
        ROOT,
        add_noise(lambda x, xp: [x[0] + 2, x[0] + 2 + 2 * compute_logistic(x[0] - x[1], xp)], 0.2),
        [0, 0],
        None,
        400,
    ),
    "No root: rate with a floor": Case(
        ROOT,
        lambda x, b: b.uniform() < 0.06 + 0.4 * compute_logistic(2 * x + 3, b.xp),
        1.0,
        None,
        400,
        0.05,
    ),
    "No minimum: hyperbola": Case(
        MINIMUM, add_noise(lambda x, xp: xp.sqrt(1 + x**2) - x, 0.1), -1.0, None, 120
    ),
}
CASES_BY_TABLE = {"development": DEVELOPMENT_CASES, "held_out": HELD_OUT_CASES}


class RepeatedSession(CompiledSession):
    """A compiled session that can reuse the XLA programs of one that differs only in its seed."""

    def reuse_programs(self, other: "RepeatedSession") -> None:
        self._evaluate_block = other._evaluate_block
        self._run_compiled_steps = other._run_compiled_steps


def generate_results(case: Case, seed_count: int, is_compiled: bool) -> Iterator[SolverResult]:
    """Yield what `find_root` or `minimize` returns for each seed."""
    generator, first_session = keras.random.SeedGenerator(0), None
    keras_backend = Backend(
        keras.ops,
        lambda shape=(): keras.random.normal(shape, seed=generator),
        lambda shape=(): keras.random.uniform(shape, seed=generator),
    )
    for seed in range(FIRST_SEED, FIRST_SEED + seed_count):
        problem = create_problem(
            case.goal, case.x0, None, case.steps, seed, None, CONFIDENCE, case.target
        )
        if is_compiled:
            session = RepeatedSession(problem, lambda x: case.evaluate(x, keras_backend), None)
            first_session = first_session or session
            session.reuse_programs(first_session)
            yield session.solve_compiled()
        else:
            rng = np.random.default_rng([seed, 1])
            backend = Backend(np, rng.standard_normal, rng.random)
            yield Session(problem).solve_problem(lambda x, b=backend: case.evaluate(x, b))


def measure_case(case: Case, seed_count: int, is_compiled: bool) -> list[str]:
    """Return the cells of a row after its name. The last three describe the successes."""
    with np.errstate(all="ignore"):
        successes = [
            each for each in generate_results(case, seed_count, is_compiled) if each.success
        ]
    cells = [f"{case.steps:,}", f"{len(successes) / seed_count:.1%}"]
    if case.solution is None or not successes:
        return [*cells, "", "", ""]
    x, low, high = np.array([[each.x, *each.interval] for each in successes]).swapaxes(0, 1)
    coverage = np.mean((low <= case.solution) & (case.solution <= high))
    error, half_width = np.median(np.abs(x - case.solution)), np.median(high - low) / 2
    return [*cells, f"{coverage:.1%}", f"{error:.3g}", f"{half_width:.3g}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "pattern", nargs="?", default="", help="regular expression for 'TABLE: PROBLEM'"
    )
    parser.add_argument("--seeds", type=int, default=200, help="runs per problem")
    parser.add_argument("--compiled", action="store_true", help="use the compiled loop")
    add_output_argument(parser)
    arguments = parser.parse_args()
    # The rows of a table may come from several runs, so its caption omits the pattern.
    command = f"python -m benchmarks.solver_coverage --seeds {arguments.seeds}"
    if arguments.compiled:
        command = f"KERAS_BACKEND={keras.backend.backend()} {command} --compiled"
    for table, cases in CASES_BY_TABLE.items():
        section = f"solver_coverage_{table}" + "_compiled" * arguments.compiled
        names = [name for name in cases if re.search(arguments.pattern, f"{table}: {name}")]
        for name in names:
            row = [name, *measure_case(cases[name], arguments.seeds, arguments.compiled)]
            text = save_table(
                section, HEADER, [row], directory=arguments.out, command=command, key_column_count=1
            )
            print(f"\n{table}\n{text}" if name == names[0] else text.splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
