"""Watches a run's ranks from other processes: brings their files to rank 0, and finds the first that fails."""
