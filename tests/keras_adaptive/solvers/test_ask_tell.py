import json
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import keras_adaptive as ka

ROOT_FINDER_PATH = Path(__file__).with_name("root_finder_format_1.json")
# Saved in the middle of a stage, with bounds, two variables and `maximize=True`.
MINIMIZER_PATH = Path(__file__).with_name("minimizer_format_1.json")
# The 0.9 quantile of N(50, 5²) after 400 steps, at points that are no longer requested.
QUANTILE_PATH = Path(__file__).with_name("quantile_format_1.json")
# Two variables after 380 of 400 steps. The current search diverges from both before that.
WEAK_ROOT_PATH = Path(__file__).with_name("weak_root_format_1.json")
QUANTILES_PATH = Path(__file__).with_name("quantiles_format_1.json")


def create_linear_function(rng):
    return lambda x: 2 * (x - 3) + rng.normal()


def create_concave_function(rng):
    return lambda x: -np.sum((x - 1) ** 2) + 0.2 * rng.normal()


@pytest.mark.parametrize(
    ("solver_class", "solve", "create_function", "x0", "options"),
    [
        (ka.RootFinder, ka.find_root, create_linear_function, 0, {}),
        (ka.Minimizer, ka.maximize, create_concave_function, [0, 0], {"maximize": True}),
    ],
)
def test_repeated_save_and_load_matches_function_result(
    solver_class, solve, create_function, x0, options, tmp_path
):
    evaluate, path = create_function(np.random.default_rng(0)), tmp_path / "state.json"
    solver = solver_class(x0, steps=150, seed=1, bounds=(-20, None), **options)
    while not solver.done:
        solver.tell(evaluate(solver.ask()))
        if len(solver.history) % 23 == 0:
            solver.save(path)
            solver = solver_class.load(path)
    expected = solve(
        create_function(np.random.default_rng(0)), x0, steps=150, seed=1, bounds=(-20, None)
    )
    result = solver.result()
    np.testing.assert_array_equal(result.path, expected.path)
    np.testing.assert_array_equal(result.interval, expected.interval)
    assert result.success and result.nfev == expected.nfev
    with pytest.raises(RuntimeError, match="has ended"):
        solver.ask()


def test_rejected_observation_leaves_state_unchanged():
    solver = ka.RootFinder(0)
    solver.tell(-1)
    point = solver.ask()
    with pytest.raises(ka.ReadingError, match="step 2"):
        solver.tell(np.nan)
    assert (solver.ask(), solver.history) == (point, [(0, -1)])
    assert solver.result().message == "The search needs more observations."


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("solver_class", "saved_path", "create_function", "solution"),
    [
        (ka.RootFinder, ROOT_FINDER_PATH, create_linear_function, 3),
        (ka.Minimizer, MINIMIZER_PATH, create_concave_function, [1, 1]),
    ],
)
def test_format_1_is_replayed_saved_whole_and_resumed(
    solver_class, saved_path, create_function, solution, tmp_path
):
    solver, expected = solver_class.load(saved_path), json.loads(saved_path.read_text())
    solver.save(tmp_path / "study.json")
    actual = json.loads((tmp_path / "study.json").read_text())
    assert actual.pop("estimate") == pytest.approx(expected.pop("estimate"))
    for actual_column, expected_column in zip(
        zip(*actual.pop("history"), strict=True),
        zip(*expected.pop("history"), strict=True),
        strict=True,
    ):
        np.testing.assert_allclose(actual_column, expected_column, rtol=1e-6, atol=1e-12)
    assert actual == expected | {"format_version": 2, "imported_readings": 0}

    evaluate = create_function(np.random.default_rng(1))
    while not solver.done:
        solver.tell(evaluate(solver.ask()))
    assert solver.result().success
    assert solver.result().x == pytest.approx(solution, abs=0.15)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("remaining_steps", [0, 300])
def test_format_1_quantile_study_continues_from_its_observations(remaining_steps, tmp_path):
    content, path = json.loads(QUANTILE_PATH.read_text()), tmp_path / "study.json"
    saved_history = [tuple(entry) for entry in content["history"]]
    content["problem"]["steps"] = len(saved_history) + remaining_steps
    path.write_text(json.dumps(content))
    solver, rng = ka.RootFinder.load(path), np.random.default_rng(1)
    assert solver.history == saved_history
    while not solver.done:
        solver.tell(rng.normal(50, 5) <= solver.ask())
    solver.save(path)
    result = solver.result()
    assert result.success and result.nfev == len(saved_history) + remaining_steps
    assert result.interval[0] < stats.norm.ppf(0.9, 50, 5) < result.interval[1]
    reloaded = ka.RootFinder.load(path)
    assert reloaded.history == solver.history and reloaded.result().interval == result.interval


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("saved_path", [WEAK_ROOT_PATH, QUANTILES_PATH])
def test_format_1_vector_study_continues_and_is_reloaded(saved_path, tmp_path):
    saved_history = [tuple(entry) for entry in json.loads(saved_path.read_text())["history"]]
    solver, path = ka.RootFinder.load(saved_path), tmp_path / "study.json"
    for actual, expected in zip(solver.history, saved_history, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-12)
    while not solver.done:
        solver.tell(saved_history[-1][1])
    solver.save(path)
    assert solver.result().nfev == 400
    np.testing.assert_array_equal(ka.RootFinder.load(path).result().x, solver.result().x)


def test_replay_mismatch_restarts_from_estimate_and_keeps_history(tmp_path):
    state, path = json.loads(ROOT_FINDER_PATH.read_text()), tmp_path / "state.json"
    state["history"][5][0] += 1
    path.write_text(json.dumps(state))
    with pytest.warns(UserWarning, match="restarts"):
        solver = ka.RootFinder.load(path)
    assert (solver.ask(), len(solver.history)) == (state["estimate"], 60)
    solver.tell(0.5)
    solver.save(path)
    assert ka.RootFinder.load(path).history == solver.history


@pytest.mark.parametrize(
    ("solver_class", "text", "message"),
    [
        (ka.RootFinder, '{"format_version": 3}', "later release"),
        (ka.RootFinder, "{", "Cannot load"),
        (ka.Minimizer, None, "goal='root'"),
    ],
)
def test_invalid_file_raises(solver_class, text, message, tmp_path):
    (tmp_path / "state.json").write_text(text or ROOT_FINDER_PATH.read_text())
    with pytest.raises(ValueError, match=message):
        solver_class.load(tmp_path / "state.json")
