"""Invariant causal prediction (Peters, Bühlmann and Meinshausen 2016).

For each subset of the covariates, the mean and variance of the least-squares residuals in each
environment are compared with those in all the others. The classic test uses Welch's t test and the
F test, and multiplies the smallest p-value by 2(E − 1). The robust test makes three changes to
keep its level:

- The F test has 2n/(κ − (n − 3)/(n − 1)) degrees of freedom for kurtosis κ (Shoemaker 2003).
- The t test pools the variances. They are equal under the null hypothesis, and skewed noise biases
  Welch's test in a small environment.
- The Bonferroni factor counts every distinct test.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, combinations, compress, islice
from typing import Literal, get_args, overload

import numpy as np
from numpy.typing import NDArray
from scipy.special import fdtr, ndtri, stdtr

from negdro._errors import InputError, format_list, require_choice, require_count, require_level
from negdro._progress import show_progress
from negdro._types import Floats, Intercept, Ints, Mask
from negdro.io import Source
from negdro.methods.baselines._common import (
    Deadline,
    FitWithNotes,
    standardize_moments,
    unstandardize_coef,
)
from negdro.moments import Moments, require_fittable, require_unweighted, sum_over_rows
from negdro.numerics import combine_matrices, limit_blas_threads, solve_subset_least_squares

type TestName = Literal["robust", "classic"]
type FourthMoments = Callable[[Floats], Floats]
"""Maps (sets, q) vectors θ to the (sets,) means of (θ'z)⁴, with z centered by environment."""

_MAX_SETS = 2**26
_MAX_TENSOR_COLUMNS = 41
_MAX_ROW_FLOPS = 10**13
"""Without a fourth-moment tensor, each set takes one multiplication for each cell of the table."""
_BATCH_CELLS = 2**18
_MIN_VARIANCE = 1e-13
"""Smaller standardized residual variances are rounding error, and count as equal."""


class AcceptedSets(Sequence[tuple[str, ...]]):
    """Sets of covariate names, by increasing size. There can be millions, so they are bitmasks."""

    def __init__(self, names: Sequence[str], bits: NDArray[np.uint8]) -> None:
        self._names, self._bits = names, bits

    def __len__(self) -> int:
        return len(self._bits)

    @overload
    def __getitem__(self, index: int) -> tuple[str, ...]: ...
    @overload
    def __getitem__(self, index: slice) -> AcceptedSets: ...
    def __getitem__(self, index: int | slice) -> tuple[str, ...] | AcceptedSets:
        if isinstance(index, slice):
            return AcceptedSets(self._names, self._bits[index])
        return tuple(compress(self._names, np.unpackbits(self._bits[index])))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and list(self) == list(other)

    def __repr__(self) -> str:
        suffix = f" and {len(self) - 8:,} more" if len(self) > 8 else ""
        return f"{list(self[:8])}{suffix}"


@dataclass(frozen=True, eq=False, kw_only=True)
class ICPFit(FitWithNotes):
    causes: tuple[str, ...]
    support: Mask
    model_rejected: bool
    model_p_value: float
    p_values: Floats
    intervals: Floats
    accepted_sets: AcceptedSets
    accepted_p_values: Floats
    test: TestName | Literal["gaussian"]
    n_sets: int
    timed_out: bool
    guaranteed: bool


def fit_icp(
    moments: Moments,
    *,
    rows: Source | None = None,
    alpha: float = 0.05,
    test: TestName = "robust",
    max_size: int | None = None,
    screen: int | None = None,
    time_budget: float | None = None,
    intercept: Intercept = "shared",
) -> ICPFit:
    """Intersect the invariant subsets of the covariates. `negdro.ICP` documents the options."""
    require_level("alpha", alpha)
    require_choice("test", test, get_args(TestName.__value__))
    for name, value in (("max_size", max_size), ("screen", screen)):
        if value is not None:
            require_count(name, value)
    require_unweighted(moments, "ICP", "Fit it without weights.")
    deadline = Deadline(time_budget)
    require_fittable(moments, intercept)
    if labels := list(compress(moments.environments, moments.counts < 2)):
        raise InputError(
            f"ICP needs two rows in each environment, but {format_list(labels)} has one."
        )

    p = len(moments.covariates)
    matrices, scale = standardize_moments(moments, intercept)
    pooled = combine_matrices(moments.shares, matrices)
    indices = np.arange(p) if screen is None or screen >= p else _select_forward(pooled, screen)
    k, columns, candidates = len(indices), np.append(indices, p), moments.take_covariates(indices)
    max_size = k if max_size is None else min(max_size, k)
    assumes_gaussian = test == "robust" and rows is None
    rows = rows if test == "robust" else None
    _require_tractable(k, max_size, 0 if rows is None else moments.n_rows)
    n_intercepts = {"none": 0, "shared": 1, "per_environment": len(matrices)}[intercept]
    with limit_blas_threads():
        invariance_test = _InvarianceTest(candidates, rows, scale[columns], test, intercept)
        search = _SubsetSearch(
            pooled[np.ix_(columns, columns)], invariance_test, alpha, moments.n_rows - n_intercepts
        )
        finished = search.run(max_size, deadline)

    any_accepted = search.max_p_value > alpha
    p_values, intervals = np.ones(p), np.full((p, 2), np.nan)
    if any_accepted:
        p_values[indices] = search.max_p_values_without
        intervals[:] = -np.inf, np.inf
        bounds = np.array([search.lower, search.upper])
        intervals[indices] = unstandardize_coef(bounds, scale[columns]).T
    support = p_values <= alpha

    caveats = {
        "Without rows, the test assumes Gaussian noise; heavy tails mislead it.": assumes_gaussian,
        f"Screening kept {k:,} of {p:,} covariates, which gives up ICP's guarantee.": k < p,
        f"The guarantee holds only if y has at most {max_size:,} direct causes.": max_size < k,
        f"Unproved: time ran out after {search.n_tested:,} of {_count_sets(k, max_size):,} "
        "sets, and any of the rest could remove a cause. Raise time_budget.": not finished,
        "The model is rejected: no set of covariates is invariant.": finished and not any_accepted,
        "No covariate is in every invariant set, so none is shown to be a cause.": (
            any_accepted and not support.any()
        ),
    }
    return ICPFit(
        coef=unstandardize_coef(solve_subset_least_squares(pooled, support), scale),
        intercept_kind=intercept,
        notes=tuple(note for note, applies in caveats.items() if applies),
        causes=tuple(compress(moments.covariates, support)),
        support=support,
        model_rejected=finished and not any_accepted,
        model_p_value=search.max_p_value,
        p_values=p_values,
        intervals=intervals,
        accepted_sets=AcceptedSets(candidates.covariates, np.concatenate(search.accepted_bits)),
        accepted_p_values=np.concatenate(search.accepted_p_values),
        test="gaussian" if assumes_gaussian else test,
        n_sets=search.n_tested,
        timed_out=not finished,
        guaranteed=finished and k == p,
    )


def _select_forward(pooled: Floats, n: int) -> Ints:
    """Return the indices of ``n`` covariates, by forward selection on the pooled second moment."""
    residual, is_selected = pooled.copy(), np.zeros(len(pooled) - 1, dtype=bool)
    for _ in range(n):
        variances = np.where(is_selected, 1, residual.diagonal()[:-1])
        j = np.where(is_selected, -1, residual[-1, :-1] ** 2 / variances).argmax()
        is_selected[j] = True
        residual -= np.outer(residual[j], residual[j] / residual[j, j])
    return np.flatnonzero(is_selected)


def _require_tractable(p: int, max_size: int, n_rows: int) -> None:
    max_sets = _MAX_SETS
    if p >= _MAX_TENSOR_COLUMNS:
        max_sets = min(max_sets, _MAX_ROW_FLOPS // (p * (n_rows + 10 * p)))
    if _count_sets(p, max_size) > max_sets:
        limit = next(size for size in range(p + 1) if _count_sets(p, size + 1) > max_sets)
        sets = f"2^{p}" if max_size == p else f"over {max_sets:,}"
        raise InputError(
            f"ICP cannot finish: {p:,} covariates make {sets} sets to test. Use max_size={limit} "
            "or less, screen=15 (which gives up the guarantee), fewer covariates, EILLS or NegDRO."
        )


def _count_sets(p: int, max_size: int) -> int:
    return 2**p if max_size >= p else sum(math.comb(p, size) for size in range(max_size + 1))


def _generate_sets(p: int, max_size: int, batch_size: int) -> Iterator[Ints]:
    """Yield every set, by increasing size, in (sets, size) batches of indices."""
    yield np.zeros((1, 0), dtype=np.intp)
    for size in range(1, max_size + 1):
        sets = combinations(range(p), size)
        while len(batch := np.fromiter(chain.from_iterable(islice(sets, batch_size)), np.intp)):
            yield batch.reshape(-1, size)


class _SubsetSearch:
    """Fits and tests batches of sets, and accumulates the results in standardized units."""

    def __init__(self, pooled: Floats, test: _InvarianceTest, alpha: float, df: int) -> None:
        """``df`` is the number of rows minus the number of intercepts."""
        self._pooled, self._test, self._alpha, self._df = pooled, test, alpha, df
        self._p = p = len(pooled) - 1
        self.n_tested = 0
        self.max_p_value = 0.0
        self.max_p_values_without = np.zeros(p)  # over the sets that omit each covariate
        self.lower, self.upper = np.full(p, np.inf), np.full(p, -np.inf)
        self.accepted_bits: list[NDArray[np.uint8]] = [np.zeros((0, (p + 7) // 8), np.uint8)]
        self.accepted_p_values: list[Floats] = [np.zeros(0)]

    def run(self, max_size: int, deadline: Deadline) -> bool:
        """Test the sets of up to ``max_size`` covariates. Return whether all were tested."""
        cells_per_set = self._p * max(len(self._test.counts), max_size) + 1
        total = _count_sets(self._p, max_size)
        with show_progress(total=total, description="ICP", unit="sets") as bar:
            for sets in _generate_sets(self._p, max_size, max(_BATCH_CELLS // cells_per_set, 64)):
                self._test_sets(sets)
                bar.update(len(sets))
                if deadline.expired:
                    break
        return self.n_tested == total

    def _test_sets(self, sets: Ints) -> None:
        index = np.arange(len(sets))[:, None]
        grams = self._pooled.take(sets[:, :, None] * (self._p + 1) + sets[:, None, :])
        thetas = np.zeros((len(sets), self._p + 1))
        thetas[index, sets] = -np.linalg.solve(grams, self._pooled[-1][sets][..., None])[..., 0]
        thetas[:, -1] = 1
        members = np.zeros((len(sets), self._p), dtype=bool)
        members[index, sets] = True

        # A p-value must be exact only if it exceeds alpha or one of the running maxima.
        maxima = np.where(members, self.max_p_value, self.max_p_values_without)
        p_values = self._test.compute_p_values(thetas, maxima.min(axis=1, initial=self._alpha))
        self.n_tested += len(sets)
        self.max_p_value = max(self.max_p_value, float(p_values.max()))
        batch_maxima = (~members * p_values[:, None]).max(axis=0)
        self.max_p_values_without = np.maximum(self.max_p_values_without, batch_maxima)
        if (accepted := p_values > self._alpha).any():
            self.accepted_bits.append(np.packbits(members[accepted], axis=1))
            self.accepted_p_values.append(p_values.compress(accepted))
            self._extend_intervals(thetas[accepted], members[accepted], grams[accepted])

    def _extend_intervals(self, thetas: Floats, members: Mask, grams: Floats) -> None:
        """Take the union with the least-squares intervals of these accepted sets."""
        noise_variances = np.maximum(thetas @ self._pooled[-1], 0) / (self._df - grams.shape[1])
        variances = noise_variances[:, None] * np.linalg.inv(grams).diagonal(axis1=1, axis2=2)
        margins = np.zeros(members.shape)
        # Half of α is spent on the choice of set, as in the authors' implementation.
        margins[members] = ndtri(1 - self._alpha / 4) * np.sqrt(variances).ravel()
        coefs = 0 - thetas[:, :-1]  # unlike negation, this gives no negative zeros
        self.lower = np.minimum(self.lower, (coefs - margins).min(axis=0))
        self.upper = np.maximum(self.upper, (coefs + margins).max(axis=0))


class _InvarianceTest:
    """Tests each environment against the rest. Without ``rows``, the kurtosis is taken as 3."""

    def __init__(
        self,
        moments: Moments,
        rows: Source | None,
        scale: Floats,
        test: TestName,
        intercept: Intercept,
    ) -> None:
        self.counts = moments.counts.astype(float)
        self._means = moments.centred_means(intercept) / scale
        self._covariances = moments.covariances / scale / scale[:, None]
        self._fourth_moments = None if rows is None else read_fourth_moments(rows, moments, scale)
        self._is_classic = test == "classic"

    def compute_p_values(self, thetas: Floats, thresholds: Floats) -> Floats:
        """Return (sets,) p-values. One that is at most its threshold may be an upper bound."""
        n, n_rest = self.counts, self.counts.sum() - self.counts
        means = thetas @ self._means.T
        variances = np.einsum("esq,sq->se", thetas @ self._covariances, thetas)
        variances = np.maximum(variances, _MIN_VARIANCE)

        rest_means = (means @ n)[:, None] / n_rest - means * (n / n_rest)
        squares = n * (variances + means**2)
        rest_squares = squares.sum(axis=1, keepdims=True) - squares - n_rest * rest_means**2
        unbiased = variances * (n / (n - 1))
        rest_unbiased = np.maximum(rest_squares, n_rest * _MIN_VARIANCE) / (n_rest - 1)

        n_tests = 2 * (len(n) - 1 if self._is_classic or len(n) == 2 else len(n))
        run_t_test = _run_welch_test if self._is_classic else _run_student_test
        differences = np.abs(means - rest_means)
        p_values = n_tests * run_t_test(differences, unbiased, rest_unbiased, n, n_rest)
        if (pending := p_values > thresholds).any():
            kurtosis = self._estimate_kurtosis(thetas[pending], variances[pending])
            f_p_values = _run_f_test(
                unbiased[pending] / rest_unbiased[pending], n, n_rest, kurtosis
            )
            p_values[pending] = np.minimum(p_values[pending], n_tests * f_p_values)
        return np.minimum(p_values, 1)

    def _estimate_kurtosis(self, thetas: Floats, variances: Floats) -> Floats | float:
        if self._fourth_moments is None:
            return 3.0
        # Dividing by the mean squared variance keeps unequal variances from inflating the kurtosis.
        n, total = self.counts, self.counts.sum()
        kurtosis = self._fourth_moments(thetas) / (variances**2 @ (n / total))
        # Under Gaussian noise, the sample kurtosis is biased by the factor (n − 1)/(n + 1).
        unbiased = kurtosis / ((n - 1) / (n + 1) @ (n / total))
        return np.clip(unbiased, 1, total)[:, None]


def _run_welch_test(differences: Floats, v1: Floats, v2: Floats, n1: Floats, n2: Floats) -> Floats:
    """Return each row's smallest two-sided p-value, for samples of variance v and size n."""
    v1, v2 = v1 / n1, v2 / n2
    df = (v1 + v2) ** 2 / (v1**2 / (n1 - 1) + v2**2 / (n2 - 1))  # Satterthwaite's
    return 2 * stdtr(df, -differences / np.sqrt(v1 + v2)).min(axis=1)


def _run_student_test(
    differences: Floats, v1: Floats, v2: Floats, n1: Floats, n2: Floats
) -> Floats:
    """As `_run_welch_test`, with a pooled variance. ``n1`` sums to the number of rows."""
    df = n1.sum() - 2
    pooled = ((n1 - 1) * v1 + (n2 - 1) * v2) / df
    return 2 * stdtr(df, -(differences / np.sqrt(pooled * (1 / n1 + 1 / n2))).max(axis=1))


def _run_f_test(ratios: Floats, n1: Floats, n2: Floats, kurtosis: Floats | float) -> Floats:
    """Return each row's smallest two-sided p-value for the variance ``ratios``."""
    df1, df2 = (2 * n / (kurtosis - (n - 3) / (n - 1)) for n in (n1, n2))
    # Ratios above 1 are inverted, so that tiny p-values are not rounded to zero.
    is_low = ratios < 1
    dfs = np.where(is_low, df1, df2), np.where(is_low, df2, df1)
    tail = fdtr(*dfs, np.minimum(ratios, 1 / ratios))
    return 2 * np.minimum(tail, 1 - tail).min(axis=1)


def read_fourth_moments(rows: Source, moments: Moments, scale: Floats) -> FourthMoments:
    """Read the tensor of a narrow table in one pass. A wide table is reread at each call."""
    q = len(scale)
    if q > _MAX_TENSOR_COLUMNS:
        return lambda thetas: (
            sum_over_rows(rows, moments, scale, partial(_add_powers, thetas), (len(thetas),))
            / moments.n_rows
        )
    # Without whitening, the small residuals of a good fit are lost to cancellation.
    variances, axes = np.linalg.eigh(moments.pooled("per_environment") / scale / scale[:, None])
    stds = np.sqrt(np.maximum(variances, 1e-15))
    i, j = np.triu_indices(q)
    tensor = sum_over_rows(rows, moments, scale, partial(_add_tensor, axes / stds), (len(i),) * 2)
    multiplicity = np.where(i == j, 1, 2)
    tensor *= np.outer(multiplicity, multiplicity) / moments.n_rows

    def contract_tensor(thetas: Floats) -> Floats:
        products = _multiply_pairs((axes * stds).T @ thetas.T)
        return np.einsum("ds,ds->s", tensor @ products, products)

    return contract_tensor


def _multiply_pairs(values: Floats) -> Floats:
    """Return the (q(q + 1)/2, n) products of pairs of the q rows, in `np.triu_indices` order."""
    q, n = values.shape
    products, start = np.empty((q * (q + 1) // 2, n)), 0
    for i in range(q):
        np.multiply(values[i], values[i:], out=products[start : start + q - i])
        start += q - i
    return products


def _add_tensor(whitening: Floats, total: Floats, _: int, rows: Floats) -> None:
    for start in range(0, len(rows), 1024):
        products = _multiply_pairs(whitening.T @ rows[start : start + 1024, :-1].T)
        total += products @ products.T


def _add_powers(thetas: Floats, total: Floats, _: int, rows: Floats) -> None:
    batch_size = max(_BATCH_CELLS // 2 // len(rows), 64)
    for start in range(0, len(thetas), batch_size):
        squares = np.square(thetas[start : start + batch_size] @ rows[:, :-1].T)
        total[start : start + batch_size] += np.einsum("sn,sn->s", squares, squares)
