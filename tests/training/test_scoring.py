"""Baselines, imbalanced classes and `--metric`."""

import json

import keras
import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics

import training
from tests.training.runs import train
from training.comparison import compare
from training.config.settings import Settings
from training.data import load
from training.inference import evaluate, predict
from training.modeling.scoring import ClassWeightedCrossentropy, create_scoring

SETTINGS = {"optimizer": "adam", "widths": (16,), "epochs": 4, "learning_rate": 0.03, "quiet": True}


def compute_true_probabilities(x):
    """About 6% of the examples are positive, and few have a probability above 0.5."""
    return expit(x[:, 0] - 3.2)


def write_imbalanced_table(directory):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(7000, 2)).astype("float32")
    y = (generator.random(len(x)) < compute_true_probabilities(x)).astype(int)
    path = directory / "rare.npz"
    np.savez(path, x_train=x[:4000], y_train=y[:4000], x_test=x[4000:], y_test=y[4000:])
    return path, x[4000:], y[4000:]


def predict_positive_probabilities(result, x):
    model = keras.saving.load_model(result.folder / "model.keras", compile=False)
    return keras.ops.convert_to_numpy(model(x))[:, 1]


@pytest.mark.jax
def test_default_run_finds_the_rare_class_with_calibrated_probabilities(tmp_path, capsys):
    path, x, y = write_imbalanced_table(tmp_path)
    result = training.train(dataset=path, out=tmp_path / "run", **SETTINGS | {"quiet": False})
    probabilities, summary = predict_positive_probabilities(result, x), result.summary
    assert np.abs(probabilities - compute_true_probabilities(x)).mean() < 0.02

    evaluation = evaluate(result.folder)
    assert min(scores.recall for scores in evaluation.classes) > 0.5
    for name in ("accuracy", "balanced_accuracy"):
        assert summary[f"test_{name}"] == pytest.approx(evaluation.metrics[name], abs=1e-3)
    assert evaluation.metrics["roc_auc"] == pytest.approx(metrics.roc_auc_score(y, probabilities))
    expected_precision = metrics.average_precision_score(y, probabilities)
    assert evaluation.metrics["average_precision"] == pytest.approx(expected_precision)
    assert evaluation.curves_path.is_file()
    predicted_recall = np.mean(predict(result.folder, x).values[y == 1] == "1")
    assert predicted_recall == pytest.approx(evaluation.classes[1].recall)

    enriched = np.r_[np.flatnonzero(y), np.flatnonzero(y == 0)[:50]]
    enriched_metrics = evaluate(result.folder, (x[enriched], y[enriched])).metrics
    expected_precision = metrics.average_precision_score(y[enriched], probabilities[enriched])
    assert enriched_metrics["average_precision"] == pytest.approx(expected_precision)

    assert summary["baseline_accuracy"] == pytest.approx(1 - y.mean())
    assert summary["baseline_balanced_accuracy"] == 0.5
    output = capsys.readouterr().out
    assert f"Test balanced accuracy: {summary['test_balanced_accuracy']:.2%}" in output
    assert "50.00%, by always predicting the majority class" in output


def test_balanced_class_weight_makes_the_rare_class_the_most_probable(tmp_path):
    path, x, y = write_imbalanced_table(tmp_path)
    result = training.train(dataset=path, out=tmp_path / "run", class_weight="balanced", **SETTINGS)
    predictions = predict_positive_probabilities(result, x) > 0.5
    expected = metrics.balanced_accuracy_score(y, predictions)
    assert result.summary["test_balanced_accuracy"] == pytest.approx(expected, abs=1e-3)
    assert expected > 0.6


@pytest.mark.parametrize(
    ("class_sizes", "settings", "expected_metric"),
    [
        ((300, 200), {}, "accuracy"),
        ((300, 40), {}, "balanced_accuracy"),
        ((300, 300, 40), {}, "balanced_accuracy"),
        ((300, 40), {"class_weight": "none"}, "accuracy"),
        ((300, 40), {"metric": "accuracy"}, "accuracy"),
        ((300, 200), {"metric": "balanced_accuracy"}, "balanced_accuracy"),
    ],
)
def test_decision_rule_follows_the_imbalance_and_the_metric(
    tmp_path, class_sizes, settings, expected_metric
):
    y = np.repeat(np.arange(len(class_sizes)), class_sizes)
    np.savez(tmp_path / "data.npz", x=np.random.default_rng(0).normal(size=(len(y), 2)), y=y)
    scoring = create_scoring(Settings(**settings), load(str(tmp_path / "data.npz")))
    assert scoring.headline_metric.name == expected_metric
    assert (scoring.decision_weights is None) == (expected_metric == "accuracy")
    assert scoring.loss_weights is None


def test_weighted_loss_matches_sklearn():
    generator = np.random.default_rng(0)
    probabilities, labels = generator.dirichlet(np.ones(3), 20), generator.integers(3, size=20)
    weights = np.array([0.5, 1.0, 4.0])
    loss = ClassWeightedCrossentropy(weights.tolist(), from_logits=False)(labels, probabilities)
    total = metrics.log_loss(labels, probabilities, sample_weight=weights[labels], normalize=False)
    assert float(loss) == pytest.approx(total / len(labels), rel=1e-5)


def test_binned_features_fit_a_skewed_effect_and_beat_the_mean(tmp_path):
    x = np.random.default_rng(0).lognormal(0, 2, (3000, 1)).astype("float32")
    y = np.sin(np.log(x[:, 0]))
    path = tmp_path / "skewed.npz"
    np.savez(path, x_train=x[:2000], y_train=y[:2000], x_test=x[2000:], y_test=y[2000:])
    result = training.train(dataset=path, out=tmp_path / "run", metric="r2", **SETTINGS)
    expected_baseline = np.abs(y[2000:] - y[:2000].mean()).mean()
    assert result.summary["baseline_mae"] == pytest.approx(expected_baseline, rel=0.02)
    assert evaluate(result.folder).metrics["r2"] == pytest.approx(result.summary["test_r2"], 1e-4)
    assert result.summary["test_r2"] > 0.8


@pytest.mark.slow
def test_metric_selects_the_epoch_the_learning_rate_and_the_ranking(tmp_path):
    path, _, _ = write_imbalanced_table(tmp_path)
    arguments = SETTINGS | {"metric": "average_precision", "early_stopping": 2, "epochs": 3}
    comparison = compare("adam", seeds=1, tune=2, dataset=path, out=tmp_path / "out", **arguments)
    best_trial = max(comparison.trial_rows, key=lambda row: row["val_average_precision"])
    assert comparison.rows[0]["learning_rate"] == pytest.approx(best_trial["learning_rate"])
    summary = json.loads((tmp_path / "out/runs/adam/seed-0/summary.json").read_text())
    scores = [row["val_average_precision"] for row in summary["history"]]
    assert summary["best_epoch"] == 1 + np.argmax(scores)
    assert comparison.rows[0]["test_average_precision"] > summary["baseline_average_precision"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"metric": "mae"}, "--metric must be one of loss, accuracy.* for classification"),
        ({"task": "regression", "class_weight": "balanced"}, "--class-weight must be"),
        ({"freeze_epochs": 1}, "--freeze-epochs applies only to a pretrained model"),
        ({"metric": "roc_auc", "validation_split": 0.01}, "--metric roc_auc is undefined"),
    ],
)
def test_inapplicable_setting_is_rejected(tmp_path, settings, message):
    with pytest.raises(training.UserError, match=message):
        train(tmp_path, **settings)
