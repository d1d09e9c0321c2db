"""The base class of the estimators: input validation, reduction to moments, and prediction."""

from dataclasses import fields
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

from negdro._errors import InputError
from negdro._types import Floats, Label
from negdro.io import ArraySource, Source, as_text, encode_labels, fill_masked, require_same_index
from negdro.methods import Fit
from negdro.methods.registry import Method
from negdro.moments import Moments, require_comparable_sizes, require_groups


class MomentsRegressor(RegressorMixin, BaseEstimator):
    """A linear regressor over `Moments`.

    A subclass sets ``_method``, and declares the method's options as dataclass fields. Each field
    of the method's result becomes the attribute ``field_``.
    """

    # Labels and weights are always meant for fit, so they are routed without a request.
    __metadata_request__fit: ClassVar = {"environment": True, "sample_weight": True}
    __metadata_request__predict: ClassVar = {"environment": True}
    __metadata_request__score: ClassVar = {"environment": False, "sample_weight": True}

    _method: ClassVar[Method]
    intercept: Any
    coef_: Floats

    def fit(self, X: Any, y: Any, environment: Any = None, *, sample_weight: Any = None) -> Self:
        """Fit the model to rows from several environments.

        Parameters
        ----------
        X : array-like or data frame of shape (n, p)
            The covariates.
        y : array-like of shape (n,)
            The target.
        environment : array-like of shape (n,)
            The environment label of each row. It is required.
        sample_weight : array-like of shape (n,), optional
            Non-negative weights, in any unit. Rows with weight 0 are dropped.

        Returns
        -------
        self
            The fitted estimator. Every estimator sets ``coef_``, ``intercept_``,
            ``intercept_kind_``, ``environments_``, ``environment_intercepts_`` and ``risks_``,
            which `NegDRO` documents.
        """
        rows = self._validate_rows(X, y, environment, sample_weight=sample_weight)
        moments = self._validate_moments(Moments.from_source(rows))
        self._store_fit(self._run_method(moments, rows), moments)
        return self._store_features(X)

    def fit_moments(self, moments: Moments) -> Self:
        """Fit the model to summary statistics. Tests that need rows assume Gaussian data.

        Parameters
        ----------
        moments : Moments
            The counts, means and covariances of each environment.

        Returns
        -------
        self
            The fitted estimator.
        """
        self._store_fit(self._run_method(self._validate_moments(moments), None), moments)
        self.n_features_in_ = len(moments.covariates)
        self.feature_names_in_ = np.array(moments.covariates, dtype=object)
        if moments.covariates == tuple(f"x{j}" for j in range(self.n_features_in_)):
            del self.feature_names_in_  # these names were generated for an unlabeled array
        return self

    def predict(self, X: Any, environment: Any = None) -> Floats:
        """Predict the target.

        Parameters
        ----------
        X : array-like or data frame of shape (n, p)
            The covariates.
        environment : array-like of shape (n,), optional
            Rows with a label in ``environments_`` get its intercept, and others ``intercept_``.

        Returns
        -------
        ndarray of shape (n,)
            The predictions.
        """
        check_is_fitted(self)
        require_same_index({"X": X, "environment": environment})
        linear_part = validate_data(self, fill_masked(X), reset=False) @ self.coef_
        if environment is None:
            return linear_part + self.intercept_
        labels = encode_labels(environment)
        if len(labels.codes) != len(linear_part):
            raise InputError(
                f"X has {len(linear_part):,} rows but environment has {len(labels.codes):,} labels."
            )
        pairs = list(zip(self.environments_, self.environment_intercepts_, strict=True))
        # Labels from a file are text, while the same column in a data frame may be numeric.
        by_label: dict[Label, float] = {as_text(label): value for label, value in pairs}
        by_label.update(pairs)
        intercepts = [
            by_label.get(label, by_label.get(as_text(label), self.intercept_))
            for label in labels.values
        ]
        return linear_part + np.array(intercepts)[labels.codes]

    def score(self, X: Any, y: Any, sample_weight: Any = None, environment: Any = None) -> float:
        """Compute the coefficient of determination of `predict`.

        Parameters
        ----------
        X, y, sample_weight : array-like
            As in `fit`.
        environment : array-like of shape (n,), optional
            As in `predict`.

        Returns
        -------
        float
            The weighted R².
        """
        require_same_index({"X": X, "y": y, "sample_weight": sample_weight})
        predicted = self.predict(X, environment)
        return float(r2_score(fill_masked(y), predicted, sample_weight=fill_masked(sample_weight)))

    def _validate_rows(self, X: Any, y: Any, environment: Any, **row_metadata: Any) -> ArraySource:
        if y is None:
            raise InputError("This estimator requires y to be passed, but the target y is None.")
        features = (
            X if hasattr(X, "columns") else check_array(fill_masked(X), ensure_all_finite=False)
        )
        rows = ArraySource(features, y, environment, **row_metadata)
        if len(getattr(y, "shape", ())) == 2:
            column_or_1d(y, warn=True)  # as every scikit-learn regressor does
        return rows

    def _validate_moments(self, moments: Moments) -> Moments:
        if self._method.needs_comparable_sizes:
            require_comparable_sizes(moments, self.intercept)
        else:
            require_groups(moments)
        return moments

    def _run_method(self, moments: Moments, rows: Source | None) -> Fit:
        options = {name: getattr(self, name) for name in self._method.defaults if name != "rows"}
        return self._method.fit(moments, rows, **options)

    def _store_fit(self, fit: Fit, moments: Moments) -> None:
        for field in fields(fit):
            setattr(self, f"{field.name}_", getattr(fit, field.name))
        self.environments_ = moments.environments
        self.environment_intercepts_ = moments.intercepts(fit.coef, fit.intercept_kind)
        self.intercept_ = float(moments.shares @ self.environment_intercepts_)
        self.risks_ = moments.risks(fit.coef, fit.intercept_kind)

    def _store_features(self, X: Any) -> Self:
        validate_data(self, X, skip_check_array=True)
        self.n_features_in_ = len(self.coef_)
        return self
