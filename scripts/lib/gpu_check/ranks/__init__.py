"""What the ranks of a job run. The checks use hvdrun's public API only."""
