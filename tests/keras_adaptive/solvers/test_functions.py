import math

import numpy as np
import pytest
from scipy.special import expit

import keras_adaptive as ka


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("x0", [0, 1])
@pytest.mark.parametrize("solution", [1e-4, -3, 1e4])
class TestScaleInvariance:
    @pytest.mark.parametrize("slope", [1, -1])
    def test_root(self, solution, x0, slope, rng):
        def h(x):
            return 7 + slope * (x / solution - 1) + 0.3 * rng.normal()

        result = ka.find_root(h, x0, target=7, seed=0)
        assert result.success
        assert result.x == pytest.approx(solution, rel=0.05)

    def test_root_of_binary_response(self, solution, x0, rng):
        def sample_response(dose):
            return rng.random() < expit(8 * (dose / solution - 1))

        result = ka.find_root(sample_response, x0, target=0.75, seed=0)
        assert result.success
        assert result.x == pytest.approx(solution * (1 + math.log(3) / 8), rel=0.06)

    @pytest.mark.parametrize("optimizer", [None, "KieferWolfowitz"])
    def test_maximum(self, solution, x0, optimizer, rng):
        def f(x):
            return 5 - (x / solution - 1) ** 2 + 0.1 * rng.normal()

        result = ka.maximize(f, x0, optimizer, steps=500, seed=0)
        assert result.success
        assert result.x == pytest.approx(solution, rel=0.05)
        assert result.fun == pytest.approx(5, abs=0.1)


def test_variables_of_different_scales(rng):
    solution = np.array([1e-4, 1, 1e4])
    mixing = np.array([[0, 1, 0], [-1, 0, 0.5], [0, 0.5, -1]])
    root = ka.find_root(
        lambda x: mixing @ (x / solution - 1) + 0.1 * rng.normal(size=3), [0] * 3, seed=0
    )
    minimum = ka.minimize(
        lambda x: np.sum((x / solution - 1) ** 2) + 0.1 * rng.normal(), [0] * 3, seed=0
    )
    for result in (root, minimum):
        assert result.success
        np.testing.assert_allclose(result.x, solution, rtol=0.05)


def test_deterministic_function_terminates_early_at_rounding_error():
    root = ka.find_root(lambda x: [x @ x, x[0] - x[1]], [1, 1], target=[25, 1], seed=0)
    np.testing.assert_allclose(root.x, [4, 3], rtol=1e-10)
    minimum = ka.minimize(
        lambda x: (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2, [-1.2, 1], seed=0
    )
    np.testing.assert_allclose(minimum.x, 1, rtol=1e-6)
    assert root.success and minimum.success and root.nit < 500 and minimum.nit < 500


def test_positive_variable_is_not_evaluated_below_zero(rng):
    result = ka.find_root(lambda x: math.log(x / 1e-4) + 0.3 * rng.normal(), 1, seed=0)
    assert result.x == pytest.approx(1e-4, rel=0.05)


def test_extrapolated_quantile_has_one_sided_interval(rng):
    result = ka.find_root(lambda x: rng.normal(50, 5) <= x, 1, target=0.9999, seed=0)
    assert result.interval[0] < result.x < result.interval[1] == np.inf
    assert result.success and "100,000 `steps`" in result.message


def test_minimum_on_bound_is_found_with_feasible_points_only(rng):
    def f(x):
        assert np.all((x >= 0) & (x <= [1, np.inf]))
        return np.sum((x - 2) ** 2) + 0.1 * rng.normal()

    result = ka.minimize(f, [0.5, 0], bounds=[(0, 1), (0, None)], seed=0)
    np.testing.assert_allclose(result.x, [1, 2], atol=0.05)
    assert result.success and result.interval[1][0] == pytest.approx(1)


@pytest.mark.parametrize(
    ("solve", "mean_function", "options"),
    [
        (ka.find_root, lambda x: x * x + 1, {}),
        (ka.find_root, lambda x: np.tanh(x) + 2, {}),
        (ka.find_root, lambda x: 0, {}),
        (ka.find_root, lambda x: x - 5, {"bounds": (-1, 1)}),
        (ka.find_root, lambda x: 1 - x, {"optimizer": ka.RobbinsMonro(1.0)}),
        (ka.minimize, lambda x: x, {}),
        (ka.minimize, lambda x: 0, {}),
        (ka.maximize, math.exp, {}),
        (ka.minimize, lambda x: x**4, {"optimizer": ka.SPSA(1000.0)}),
    ],
)
@pytest.mark.parametrize("noise_std", [0, 0.3])
def test_missing_solution_or_divergence_is_reported_as_failure(
    solve, mean_function, options, noise_std, rng
):
    result = solve(
        lambda x: mean_function(x) + noise_std * rng.normal(), 0.5, steps=400, seed=0, **options
    )
    assert not result.success
    assert "Converged" not in result.message
    assert np.isfinite(result.x)


@pytest.mark.parametrize("steps", [1, 2, 7, 33, 150])
def test_result_counts_every_evaluation_within_budget(steps, rng):
    points = []

    def h(x):
        points.append(x)
        return x - 1 + rng.normal(size=(2, 1))

    def f(x):
        return np.sum(h(x) ** 2)

    for solve, function, optimizer, evaluations_per_step in [
        (ka.find_root, h, None, 1),
        (ka.minimize, f, ka.SPSA(), 2),
        (ka.minimize, f, ka.KieferWolfowitz(), 4),
    ]:
        points.clear()
        result = solve(function, np.zeros((2, 1)), steps=steps, seed=0, optimizer=optimizer)
        assert result.nfev == result["nfev"] == len(points)
        assert (steps - 1) * evaluations_per_step < len(points) <= steps * evaluations_per_step
        assert result.path.shape == (steps + 1, 2, 1)
        np.testing.assert_array_equal(result.path[[0, -1]], [np.zeros((2, 1)), result.x])
        assert np.all((result.interval[0] <= result.x) & (result.x <= result.interval[1]))


@pytest.mark.parametrize(
    ("invalid", "reason"), [(np.nan, "is NaN"), ([1, 2], r"has shape \(2,\)"), (None, "is None")]
)
def test_invalid_observation_raises_with_step_and_path(invalid, reason, rng):
    count = iter(range(1, 1000))
    with pytest.raises(ka.ReadingError, match=f"step 300, .*{reason}") as error_info:
        ka.find_root(lambda x: invalid if next(count) == 300 else x - 3 + rng.normal(), 0, seed=0)
    assert (error_info.value.step, len(error_info.value.path)) == (300, 300)
    assert error_info.value.path[-1] == pytest.approx(3, abs=0.5)


def test_explicit_gains_follow_robbins_monro_recursion(rng):
    errors, path = rng.normal(size=50), [0.0]
    for t, z in enumerate(errors, 1):
        path.append(path[-1] + 0.8 / (t + 2) ** 0.7 * (3 - (path[-1] + z)))
    optimizer, stream = ka.RobbinsMonro(0.8, power=0.7, offset=2, averaging=True), iter(errors)
    result = ka.find_root(lambda x: x + next(stream), 0, 3, steps=50, optimizer=optimizer)
    np.testing.assert_allclose(result.path[:-1], path[:-1])
    assert result.x == pytest.approx(np.average(path[1:]))


def test_optimizer_without_learning_rate_estimates_scale(rng):
    optimizer = ka.SPSA(averaging=True)
    result = ka.minimize(lambda x: (x / 1e4 - 1) ** 2 + 0.1 * rng.normal(), 0, optimizer, seed=0)
    assert result.success
    assert result.x == pytest.approx(1e4, rel=0.05)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x0": np.nan}, "`x0` must be a finite"),
        ({"x0": []}, "x0.size=0"),
        ({"steps": 0}, "steps=0"),
        ({"bounds": (1, 2)}, "`x0` must be within `bounds`"),
        ({"bounds": (1, -1)}, "low < high"),
        ({"confidence": 95}, "confidence=95"),
        ({"seed": -1}, "seed=-1"),
        ({"chains": 0}, "chains=0"),
        ({"bounds": (-1, 1), "optimizer": ka.SPSA(bounds=(-2, 2))}, "not to both"),
        ({"optimizer": "adam"}, "'spsa' or 'kieferwolfowitz'"),
        ({"optimizer": ka.SPSA(clipnorm=1)}, "clipnorm"),
        ({"optimizer": ka.SPSA(maximize=True)}, "use ka.maximize"),
    ],
)
def test_invalid_argument_raises(arguments, message):
    with pytest.raises(ValueError, match=message):
        ka.minimize(abs, **{"x0": 0} | arguments)


@pytest.mark.parametrize("noise_std", [0, 0.3])
def test_constant_function_between_two_bounds_terminates(noise_std, rng):
    result = ka.minimize(lambda x: noise_std * rng.normal(), 0.5, bounds=(0, 1), steps=300, seed=0)
    assert not result.success


def test_seeds_beyond_float_precision_are_distinct():
    def solve_with_seed(seed):
        rng = np.random.default_rng(0)
        return ka.minimize(lambda x: x @ x + rng.normal(), [1, 1], steps=100, seed=seed).x

    assert not np.array_equal(solve_with_seed(2**100), solve_with_seed(2**100 + 1))
