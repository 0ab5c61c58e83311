"""How far a score may be from what the model would score on many more images of the same kind."""

import math

import numpy as np

from imtrain.results.scores import AnyOutputs, Outputs, TagOutputs, score_table

Z_95 = 1.959964
RESAMPLES, MAX_RESAMPLED_VALUES = 200, 200_000


def wilson_interval(per_cent: float, count: int) -> tuple[float, float]:
    """95%, for a share of hits. Unlike the normal approximation, it holds near 100 and for few images."""
    share, spread = per_cent / 100, Z_95**2 / count
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return 100 * max(0, centre - half), 100 * min(1, centre + half)


def interval(name: str, outputs: AnyOutputs) -> tuple[float, float] | None:
    """95%: Wilson's for top-1, and the bootstrap's for any other score, unless that would take long."""
    count = len(outputs.indices)
    if isinstance(outputs, Outputs) and name == "top1":
        return wilson_interval(outputs.top1.mean(), count)
    if isinstance(outputs, Outputs) and name != "auc":
        outputs = outputs._replace(probabilities=outputs.probabilities[:, :0])
    if max(count, outputs.probabilities.size) > MAX_RESAMPLED_VALUES:
        return None
    rng = np.random.default_rng(0)
    samples = (rng.integers(count, size=count) for _ in range(RESAMPLES))
    score = score_table(isinstance(outputs, TagOutputs))[name]
    values = np.array([score(type(outputs)(*(column[chosen] for column in outputs))) for chosen in samples])
    if np.isnan(values).all():
        return None
    low, high = np.nanquantile(values, [0.025, 0.975])
    return float(low), float(high)
