"""Success and coverage rates over many seeds, checked with one-sided binomial tests."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

import keras_adaptive as ka

pytestmark = pytest.mark.slow
SEED_COUNT = 60
# Probability that a test fails although the true rate meets its bound.
SIGNIFICANCE_LEVEL = 0.005


def solve_with_seeds(solve, function, x0, seed_count=SEED_COUNT, **options):
    """Return one result per seed. `function` takes a point and a random generator."""
    results = []
    for seed in range(seed_count):
        rng = np.random.default_rng([seed, 1])
        results.append(solve(lambda x, rng=rng: function(x, rng), x0, seed=seed, **options))
    return results


def add_noise(mean_function, std):
    def evaluate(x, rng):
        mean = np.asarray(mean_function(x))
        return mean + std * rng.normal(size=mean.shape)

    return evaluate


def is_covered(result, solution):
    return bool(np.all((result.interval[0] <= solution) & (solution <= result.interval[1])))


def assert_rate(outcomes, at_least=0.0, at_most=1.0):
    count, total = sum(outcomes), len(outcomes)
    assert stats.binom.cdf(count, total, at_least) > SIGNIFICANCE_LEVEL, f"{count} of {total}"
    assert stats.binom.sf(count - 1, total, at_most) > SIGNIFICANCE_LEVEL, f"{count} of {total}"


@pytest.mark.parametrize(
    ("solve", "function", "solution"),
    [
        (ka.find_root, lambda x, rng: np.exp(x) - 5 + rng.normal(), np.log(5)),
        (ka.find_root, lambda x, rng: (rng.normal(40, 5) <= x) - 0.5, 40),
        (ka.minimize, lambda x, rng: np.exp(x - 2) - x + 0.1 * rng.normal(), 2),
    ],
    ids=["root", "binary", "minimum"],
)
def test_intervals_have_nominal_coverage(solve, function, solution):
    results = solve_with_seeds(solve, function, 0, seed_count=300, steps=600)
    outcomes = [is_covered(result, solution) for result in results]
    # An interval allows for kinks and flat solutions, so it is conservative for smooth functions.
    assert_rate(outcomes, at_least=0.95, at_most=0.98)
    assert np.mean(outcomes) >= 0.92


@pytest.mark.parametrize(("solve", "power"), [(ka.minimize, 4), (ka.find_root, 3)])
def test_interval_covers_degenerate_solution(solve, power):
    results = solve_with_seeds(solve, add_noise(lambda x: (x - 1.3) ** power, 0.1), 0, steps=500)
    assert_rate([result.success and is_covered(result, 1.3) for result in results], at_least=0.9)


@pytest.mark.parametrize(
    ("solve", "function", "solution", "options"),
    [
        (
            ka.find_root,
            lambda x, rng: rng.exponential() <= x,
            np.log(100),
            {"target": 0.99, "steps": 2000},
        ),
        (ka.find_root, add_noise(lambda x: max(x - 2, 8 * (x - 2)), 1), 2, {"steps": 300}),
        (ka.minimize, add_noise(lambda x: max(x - 2, 3 * (2 - x)), 0.5), 2, {"steps": 150}),
    ],
    ids=["tail_quantile", "kinked_root", "kinked_minimum"],
)
def test_interval_covers_irregular_solution(solve, function, solution, options):
    results = solve_with_seeds(solve, function, 0, seed_count=30, **options)
    assert_rate([result.success for result in results], at_least=0.8)
    assert_rate(
        [is_covered(result, solution) for result in results if result.success], at_least=0.9
    )


@pytest.mark.parametrize(
    ("mean_function", "std", "solution"),
    [
        (lambda x: 6 * (x[1] - np.exp(x[0] / 2)) ** 2 + (x[0] - 1) ** 2, 0.1, [1, np.exp(0.5)]),
        (lambda x: max(x.sum() - 2, 4 * (2 - x.sum())) + (x[0] - x[1]) ** 2, 0.3, [1, 1]),
    ],
    ids=["curved_valley", "oblique_kink"],
)
def test_interval_covers_minimum_that_biases_polynomial(mean_function, std, solution):
    results = solve_with_seeds(ka.minimize, add_noise(mean_function, std), [-1, 0.5], 30, steps=200)
    outcomes = [result.success and is_covered(result, solution) for result in results]
    assert_rate(outcomes, at_least=0.9)


@pytest.mark.parametrize("coupling", [0, 0.3])
def test_intervals_cover_vector_of_tail_quantiles(coupling):
    def sample_responses(x, rng):
        return rng.normal(5, 1, 2) <= x + coupling * x[::-1]

    solution = stats.norm.ppf(0.9, 5) / (1 + coupling)
    results = solve_with_seeds(ka.find_root, sample_responses, [1, 1], 15, target=0.9, steps=1500)
    outcomes = [result.success and is_covered(result, solution) for result in results]
    assert_rate(outcomes, at_least=0.85)


@pytest.mark.parametrize(("weight", "target", "steps"), [(0.004, 0.999, 1000), (0.015, 0.99, 2000)])
def test_interval_covers_quantile_in_distant_second_mode(weight, target, steps):
    def sample_response(x, rng):
        return (rng.normal(50, 10) if rng.random() < weight else rng.normal()) <= x

    solution = stats.norm.isf((1 - target) / weight, 50, 10)
    results = solve_with_seeds(ka.find_root, sample_response, 1, 25, target=target, steps=steps)
    outcomes = [is_covered(result, solution) for result in results if result.success]
    assert_rate(outcomes, at_least=0.9)


def test_binary_response_that_stays_below_target_has_no_root():
    def sample_response(x, rng):
        return rng.random() < 0.97 * expit(x - 3)

    results = solve_with_seeds(ka.find_root, sample_response, 1, seed_count=30, target=0.99)
    assert_rate([result.success for result in results], at_most=0.01)


def test_interval_includes_error_of_too_small_gain():
    function, optimizer = add_noise(lambda x: x - 0.5, 1), ka.RobbinsMonro(0.3)
    results = solve_with_seeds(ka.find_root, function, 0, 30, optimizer=optimizer, steps=300)
    assert_rate([is_covered(result, 0.5) for result in results if result.success], at_least=0.9)


def test_long_run_in_rosenbrock_valley_is_not_reported_as_success():
    function = add_noise(lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2, 1)
    for result in solve_with_seeds(ka.minimize, function, [-1.2, 1], seed_count=3, steps=12_000):
        assert not result.success or is_covered(result, 1)


def test_stall_in_rosenbrock_valley_is_not_reported_as_success():
    function = add_noise(lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2, 1)
    results = solve_with_seeds(ka.minimize, function, [-1.2, 1])
    assert_rate([result.success and not is_covered(result, 1) for result in results], at_most=0.02)


@pytest.mark.parametrize(
    "mean_function",
    [
        lambda x: [x[0] - 1, 1 - np.tanh(x[1])],
        lambda x: [x[0] - x[1], 1 / (1 + x[1] ** 2)],
        # Each component changes sign, but their difference does not.
        lambda x: [x[0] - np.tanh(x[1]), x[0] - 2 + np.tanh(x[1])],
    ],
)
def test_asymptote_is_rarely_reported_as_root(mean_function):
    results = solve_with_seeds(ka.find_root, add_noise(mean_function, 0.3), [0, 0.5], steps=600)
    assert_rate([result.success for result in results], at_most=0.01)


def test_plateau_is_rarely_reported_as_minimum():
    function = add_noise(lambda x: (x[0] - 1) ** 2 + np.exp(-max(x[1], -300)), 0.1)
    results = solve_with_seeds(ka.minimize, function, [0, 0], steps=500)
    assert_rate([result.success for result in results], at_most=0.03)


def test_weak_slope_in_several_variables_is_confirmed():
    solution = np.array([1, -1.5, 0.5])

    def sample_gradient(weights, rng):
        row = rng.normal(size=3)
        return (expit(row @ weights) - (rng.random() < expit(row @ solution))) * row

    results = solve_with_seeds(ka.find_root, sample_gradient, np.zeros(3), 30, steps=4000)
    outcomes = [result.success and np.allclose(result.x, solution, atol=0.35) for result in results]
    assert_rate(outcomes, at_least=0.9)
