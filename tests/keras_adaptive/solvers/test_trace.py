"""The solvers request the points that saved studies hold.

A study is loaded by replaying it, so a change of these points prevents users' studies from
resuming. Rare binary responses and the last stage of a weakly determined vector root differ from
format 1, and `test_ask_tell.py` loads such studies.
`python test_trace.py` records the trace with the `keras_adaptive` that it imports.
"""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
from scipy.special import expit

import keras_adaptive as ka

TRACE_PATH = Path(__file__).with_name("trace.json")
STEPS = 400
# Each point depends on all earlier ones, so a few evenly spaced points detect any change.
RECORDED_POINT_COUNT = 8
SCALES = np.array([1e-4, 1, 1e4])
MIXING = np.array([[0, 1, 0], [-1, 0, 0.5], [0, 0.5, -1]])


def add_noise(mean_function, std=0.3):
    def evaluate(x, rng):
        mean = np.asarray(mean_function(x), float)
        return mean + std * rng.normal(size=mean.shape)

    return evaluate


def compute_rosenbrock(x):
    return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2


def compute_quadratic(x):
    return np.sum((x - 2) ** 2)


# Name -> function of (x, rng), x0, options.
ROOT_CASES = {
    "exponential": (add_noise(lambda x: np.exp(x) - 5), 0, {}),
    "tiny_root": (add_noise(lambda x: x / 1e-4 - 1), 1, {}),
    "degenerate_root": (add_noise(lambda x: (x - 1.3) ** 3), 0, {}),
    "overflow": (add_noise(lambda x: x - 3 if x < 3.2 else np.inf), 0, {}),
    "binary": (lambda x, rng: rng.random() < expit((x - 300) / 40), 1, {"target": 0.5}),
    "quantile": (lambda x, rng: rng.lognormal(4, 0.5) <= x, 1, {"target": 0.9}),
    "skewed_noise": (lambda x, rng: x - rng.lognormal(0, 1.5), 0, {}),
    "mixed_scales": (add_noise(lambda x: MIXING @ (x / SCALES - 1)), [0, 0, 0], {}),
    "plateau": (add_noise(lambda x: [x[0] - 1, 1 - np.tanh(x[1])]), [0, 0.5], {}),
    "no_root": (add_noise(lambda x: x * x + 1), 0.5, {}),
    "root_outside_bounds": (add_noise(lambda x: x - 5), 0.5, {"bounds": (-1, 1)}),
    "pole": (add_noise(lambda x: 1 / (x - 2.1), std=0), 0, {}),
    "fixed_gains": (add_noise(lambda x: x - 3), 0, {"optimizer": ka.RobbinsMonro(0.8, 0.7)}),
}
MINIMUM_CASES = {
    "asymmetric": (add_noise(lambda x: np.exp(x - 2) - x), 0, {}),
    "degenerate_minimum": (add_noise(lambda x: (x - 1.3) ** 4), 0, {}),
    "rosenbrock": (add_noise(compute_rosenbrock), [-1.2, 1], {}),
    "saddle": (add_noise(lambda x: x[0] * x[1] + 0.01 * (x @ x) ** 2), [0, 0], {}),
    "on_bound": (add_noise(compute_quadratic), [0.5, 0], {"bounds": [(0, 1), (0, None)]}),
    "heteroscedastic": (lambda x, rng: (x - rng.normal(5, 1)) ** 2, 0, {}),
    "unbounded": (add_noise(lambda x: x), 0.5, {}),
    "kiefer_wolfowitz": (add_noise(compute_quadratic), [0] * 3, {"optimizer": "kieferwolfowitz"}),
    "averaging": (add_noise(compute_quadratic), 0, {"optimizer": ka.SPSA(averaging=True)}),
}
CASES = ROOT_CASES | MINIMUM_CASES


def record_trace(name):
    function, x0, options = CASES[name]
    rng, points = np.random.default_rng(0), []

    def record_and_evaluate(x):
        points.append(np.ravel(x).tolist())
        return function(x, rng)

    solve = ka.find_root if name in ROOT_CASES else ka.minimize
    result = solve(record_and_evaluate, x0, steps=STEPS, seed=0, **options)
    indices = np.linspace(0, len(points) - 1, RECORDED_POINT_COUNT + 1)[1:].astype(int)
    selected = [points[index] for index in indices] + [np.ravel(result.x).tolist()]
    return {"success": result.success, "nfev": result.nfev, "points": selected}


def record_compiled_trace():
    generator = keras.random.SeedGenerator(0)

    def evaluate(x):
        return keras.ops.sum((x - 1) ** 2) + 0.3 * keras.random.normal((), seed=generator)

    result = ka.minimize(evaluate, [0, 0], steps=STEPS, seed=0, chains=3, bounds=(-2, None))
    return {"success": result.success, "nfev": result.nfev, "points": result.x.tolist()}


def assert_matches_trace(actual, name, tolerance):
    expected = json.loads(TRACE_PATH.read_text())[name]
    assert (actual["success"], actual["nfev"]) == (expected["success"], expected["nfev"])
    np.testing.assert_allclose(actual["points"], expected["points"], rtol=tolerance, atol=1e-12)


@pytest.mark.parametrize("name", CASES)
def test_requested_points_and_estimate_match_trace(name):
    assert_matches_trace(record_trace(name), name, tolerance=1e-6)


@pytest.mark.slow
@pytest.mark.jax
def test_compiled_chains_match_trace():
    name = f"compiled_{keras.backend.backend()}"
    assert_matches_trace(record_compiled_trace(), name, tolerance=1e-4)


if __name__ == "__main__":
    traces = json.loads(TRACE_PATH.read_text()) if TRACE_PATH.exists() else {}
    traces |= {name: record_trace(name) for name in CASES}
    traces[f"compiled_{keras.backend.backend()}"] = record_compiled_trace()
    lines = [f"{json.dumps(name)}: {json.dumps(trace)}" for name, trace in traces.items()]
    TRACE_PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n")
