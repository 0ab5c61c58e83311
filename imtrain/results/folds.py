"""The summary of a cross-validation."""

import json
import logging
import statistics
from pathlib import Path
from typing import Any

from imtrain.results.run_folder import DONE, RESULT
from imtrain.system.files import write_json

log = logging.getLogger("imtrain")


def fold_name(fold: int) -> str:
    return f"fold{fold}"


def summarise_folds(top_dir: str, count: int) -> dict[str, Any]:
    """Of several jobs, the one that finds all folds finished writes the summary. The others get an empty one."""
    folds = [Path(top_dir, fold_name(fold)) for fold in range(count)]
    if not all((fold / DONE).exists() for fold in folds):
        return {}
    results = [json.loads((fold / RESULT).read_bytes()) for fold in folds]
    # The last epoch's scores: each fold's best epoch is chosen by that fold, which flatters it.
    scores = [result["top1"] for result in results]
    summary = {"top1": statistics.mean(scores), "top1_std": statistics.stdev(scores), "folds": results}
    write_json(Path(top_dir, RESULT), summary)
    log.info("%d folds: top1 %.2f +- %.2f", count, summary["top1"], summary["top1_std"])
    return summary
