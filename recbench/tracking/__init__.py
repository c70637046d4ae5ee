"""From a run's local spool to MLflow, and back. No other package imports MLflow."""
