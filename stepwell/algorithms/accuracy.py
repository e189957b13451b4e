"""Accuracy and pass@k, with 95% confidence intervals over the choice of prompts."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, stdev
from typing import NamedTuple

_Z = NormalDist().inv_cdf(0.975)


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def best_of_k(scores: Sequence[float], k: int) -> float:
    """The expected best of `k` of the scores, drawn without replacement. For 0 and 1 this is pass@k, unbiased."""
    k, ranked = min(k, len(scores)), sorted(scores)
    draws = math.comb(len(ranked), k)
    return math.fsum(score * (math.comb(below, k - 1) / draws) for below, score in enumerate(ranked))


def estimate(per_prompt: Sequence[float]) -> Estimate:
    """Replies to one prompt are not independent, so only prompts count as samples.

    Between 0 and 1 this is Wilson's interval, which holds at the ends too; elsewhere it is the normal one.
    """
    n, mean = len(per_prompt), fmean(per_prompt)
    if not all(-1e-9 <= value <= 1 + 1e-9 for value in per_prompt):
        half = _Z * stdev(per_prompt) / math.sqrt(n) if n > 1 else 0.0
        return Estimate(mean, mean - half, mean + half)
    mean, shrink = min(1.0, max(0.0, mean)), 1 + _Z**2 / n
    centre = (mean + _Z**2 / (2 * n)) / shrink
    half = _Z * math.sqrt(mean * (1 - mean) / n + _Z**2 / (4 * n**2)) / shrink
    return Estimate(mean, max(0.0, min(mean, centre - half)), min(1.0, max(mean, centre + half)))
