"""From a run's local spool to MLflow, and back. No other package imports MLflow."""

import os

# MLflow reads these when it is imported. A user's own setting wins.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "3")  # The default blocks for four minutes.
