"""The prior on how strongly a latent variable acts on its children.

With r_j = λ_j² / D_j the precision with which child j measures it, there are two terms.

- The children's fractions π_j of Σ r cost −2 log(2 (1 − Σ π_j²)). For two children that is a
  uniform prior on π, on the logit scale. A latent copy of x can take over any edge from x without
  loss of likelihood, but pays this Occam factor for having to be measured so much better by x than
  by the rest. It also keeps error variances away from zero (Heywood cases).
- If the latent variable has no parents and never changes, each child costs 4 log(1 + r_j D_h / 2).
  Such a confounder is presumed not to explain nearly all of a child, which could then as well be
  its cause.
"""

import math

import numpy as np

from negdro._types import Floats, Ints
from negdro.structure._compile import compile_kernel

_CONFOUNDER_SCALE = 2.0
_CONFOUNDER_SHAPE = 2.0
_MIN_DIVERSITY = 1e-8


@compile_kernel
def compute_latent_penalty(
    parameters: Floats, weights: Floats, d: int, index: Ints, gradient: Floats, curvature: Floats
) -> float:
    """Return the penalty. Add to the log prior's ``gradient``, and to a bound on its ``curvature``.

    Those two follow the numbers in ``index``. Higher numbers than they hold are ignored.
    """
    environment_count, q, _ = parameters.shape
    total_weight, penalty, precisions = 0.0, 0.0, np.empty(d)
    for e in range(environment_count):
        total_weight += weights[e, 0]
    for h in range(d, q):
        is_confounder, total, squares = True, 1e-100, 0.0
        for j in range(d):
            precisions[j] = 0.0
            for e in range(environment_count):
                if parameters[e, j, h] != 0:
                    scale = weights[e, 0] / total_weight * math.exp(-parameters[e, j, q + 1])
                    precisions[j] += scale * parameters[e, j, h] ** 2
            total, squares = total + precisions[j], squares + precisions[j] ** 2
        for e in range(environment_count):
            for c in range(q + 2):
                is_confounder &= not 0 <= index[e, h, c] < len(gradient)
        diversity = max(1 - squares / total**2, _MIN_DIVERSITY)
        penalty -= 2 * math.log(2 * diversity)
        factor = is_confounder * math.exp(parameters[0, h, q + 1]) / _CONFOUNDER_SCALE
        for j in range(d):
            if precisions[j] == 0:
                continue
            penalty += 2 * _CONFOUNDER_SHAPE * math.log1p(factor * precisions[j])
            # The derivative of half the penalty in r_j, and a size for it that cannot vanish.
            derivative = 2 * (precisions[j] / total - 1 + diversity) / (total * diversity)
            derivative += _CONFOUNDER_SHAPE * factor / (1 + factor * precisions[j])
            size = abs(derivative) + 1 / total
            for e in range(environment_count):
                scale = weights[e, 0] / total_weight * math.exp(-parameters[e, j, q + 1])
                loading, variance = index[e, j, h], index[e, j, q + 1]
                gradient[loading] -= 2 * derivative * scale * parameters[e, j, h]
                curvature[loading] += 2 * size * scale
                gradient[variance] += derivative * scale * parameters[e, j, h] ** 2
                curvature[variance] += size * scale * parameters[e, j, h] ** 2 / 4
    return penalty
