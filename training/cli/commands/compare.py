"""Train several optimizers on the same data and initial weights, and write a report."""

import argparse

from training.cli.flags import add_train_flags, get_explicit_settings

COMPARISON_ARGUMENTS = ("optimizers", "seeds", "tune", "target")


def parse_target(text: str) -> float:
    """Parse a number or a percentage."""
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected 0.9 or 90%, not {text!r}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("comparison")
    group.add_argument(
        "--optimizers",
        metavar="A,B,C",
        help="names as for train; each may have its own arguments: 'adam,sgd(learning_rate=0.1)'",
    )
    group.add_argument(
        "--seeds", metavar="N", type=int, help="runs per optimizer, from --seed up (default: 3)"
    )
    group.add_argument(
        "--tune",
        metavar="TRIALS",
        type=int,
        nargs="?",
        const=5,
        help="first select the best of TRIALS (5) learning rates per optimizer on validation data",
    )
    group.add_argument(
        "--target",
        metavar="X",
        type=parse_target,
        help="measure the time to this validation accuracy (0.9 or 90%%) or, for regression, mean "
        "absolute error (default: slightly worse than the best optimizer's)",
    )
    add_train_flags(parser, excluded_fields=("optimizer",))


def run(args: argparse.Namespace) -> None:
    from training.comparison import compare

    arguments = {name: getattr(args, name) for name in COMPARISON_ARGUMENTS}
    compare(**arguments, **get_explicit_settings(args))
