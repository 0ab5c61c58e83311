"""What a run produces: checkpoints, the run folder, evaluation results, log messages and the report."""
