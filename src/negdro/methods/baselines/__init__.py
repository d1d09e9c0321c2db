"""The methods that the NegDRO paper compares against, one in each module."""

from negdro.methods.baselines._common import Deadline, FitWithNotes, RandomState

__all__ = ["Deadline", "FitWithNotes", "RandomState"]
