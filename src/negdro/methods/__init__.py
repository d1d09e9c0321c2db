"""Estimation methods: functions from `Moments` to a frozen result."""

from negdro.methods._base import Fit

__all__ = ["Fit"]
