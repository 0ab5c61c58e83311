"""What a run leaves behind: checkpoints, its folder, scores and the report."""
