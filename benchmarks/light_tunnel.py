"""Findings and errors on the Causal Chambers light tunnel, whose physics is known.

Takes one table of `lt_interventions_standard_v1`, with the experiment's name less "uniform_" in
the column `environment`. Errors are on standardised coefficients. The truth is least squares on
the three colours alone, or nothing when the target is a colour. Where `analyze` finds curves, its
truth is the average slopes of splines on the colours.
"""

import argparse

import numpy as np
import pandas
from _timing import print_table
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import SplineTransformer

import negdro

COLOURS = ["red", "green", "blue"]
SENSORS = ["ir_1", "ir_2", "ir_3", "vis_1", "vis_2", "vis_3"]


def others(target):
    return [sensor for sensor in SENSORS if sensor != target]


def cases():
    for target in SENSORS:
        twin = target.replace("ir", "vis") if "ir" in target else target.replace("vis", "ir")
        yield target, [twin], [f"t_{twin}_weak"], f"{twin} rescaled"
    for strength in ("weak", "strong"):
        for target in SENSORS:
            environments = [f"t_{sensor}_{strength}" for sensor in others(target)]
            yield target, others(target), environments, f"five sensors, {strength}"
    for strength in ("mid", "strong"):
        for target in SENSORS:
            environments = [f"{colour}_{strength}" for colour in COLOURS]
            yield target, others(target), environments, f"colours, {strength}"
    environments = [f"{c}_{strength}" for c in ("green", "blue") for strength in ("mid", "strong")]
    yield "red", SENSORS, environments, "green and blue"


def average_slopes(table, target, environments):
    """Of a regression on cubic splines of the three colours, fitted by scikit-learn."""
    rows = table[table["environment"].isin(["reference", *environments])]
    model = make_pipeline(SplineTransformer(n_knots=8), LinearRegression())
    colours = rows[COLOURS].to_numpy(float)
    model.fit(colours, rows[target])
    inside = np.clip(colours, colours.min(axis=0) + 0.01, colours.max(axis=0) - 0.01)
    steps = 0.01 * np.eye(3)
    return [np.mean(model.predict(inside + h) - model.predict(inside - h)) / 0.02 for h in steps]


def sensors(table):
    for target, decoys, environments, description in cases():
        result = negdro.analyze(
            table,
            target=target,
            environment="environment",
            covariates=[colour for colour in COLOURS if colour != target] + decoys,
            only=["reference", *environments],
        )
        moments, truth = result.moments, np.zeros(len(result.coef))
        if target in SENSORS:
            truth[:3] = negdro.ERM().fit_moments(moments.take_covariates(range(3))).coef_
        spreads = np.sqrt(moments.pooled("shared").diagonal())
        fits = [model.fit_moments(moments).coef_ for model in (negdro.ERM(), negdro.NegDRO())]
        errors = np.array([*fits, result.selected_coef]) - truth
        if result.curves:
            errors[-1] = result.selected_coef
            errors[-1, :3] -= average_slopes(table, target, environments)
        errors *= spreads[:-1] / spreads[-1]
        sizes = (f"{size:.3f}" for size in np.linalg.norm(errors, axis=1))
        named = (", ".join(result.having(finding)) for finding in ("confirmed", "likely"))
        yield [target, description, *sizes, *named]


def declared(table):
    """The five-decoy cases, with the colours declared randomised."""
    confirmed = []
    for target, decoys, environments, description in cases():
        if description.startswith("five"):
            options = {"covariates": COLOURS + decoys, "only": ["reference", *environments]}
            result = negdro.analyze(
                table, target=target, environment="environment", randomized=COLOURS, **options
            )
            is_bounded = np.isfinite(result.conf_int(robust=True)[:3]).all()
            confirmed.append(is_bounded and list(result.having("confirmed")) == COLOURS)
    return f"Declared randomised, just the colours are confirmed in {sum(confirmed)} of 12 cases."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    args = parser.parse_args()
    table = pandas.read_csv(args.path, low_memory=False)
    header = ["Least squares", "Dense NegDRO", "`analyze`", "`confirmed`", "`likely`"]
    print_table(["Target", "Environments", *header], sensors(table))
    print("\n" + declared(table))
