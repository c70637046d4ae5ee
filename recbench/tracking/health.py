"""Looks at a store without opening it, which would create or migrate it, and without waiting long."""

import os
import re
import threading
from concurrent.futures import Future

from mlflow import MlflowClient, MlflowException

from recbench.errors import UsageError, pip_command
from recbench.tracking.credentials import hide
from recbench.tracking.location import is_database, is_server, sqlite_file, without_credentials
from recbench.tracking.schema import Schema, read_schema, require_usable

_SECONDS_TO_ANSWER = 8
_DRIVERS = {"psycopg2": "psycopg2-binary", "psycopg": "psycopg[binary]", "MySQLdb": "mysqlclient"}


def look_at_store(uri: str) -> Schema | None:
    """Raises UsageError if it cannot be used. A server's schema is its own affair, and is None."""
    shown = without_credentials(uri)
    if not (is_database(uri) or is_server(uri) or uri.startswith("databricks")):
        raise UsageError(
            f"{shown} is neither a database nor a server. "
            "Set MLFLOW_TRACKING_URI to sqlite:///PATH or http://HOST:PORT, or unset it."
        )
    answer: Future[Schema | None] = Future()
    # A daemon, since a database's driver may wait for minutes.
    threading.Thread(target=_ask, args=(uri, answer), daemon=True).start()
    try:
        schema = answer.result(_SECONDS_TO_ANSWER)
    except Exception as error:  # Each kind of store raises its own.
        cause = _first_cause(error) if answer.done() else f"no answer in {_SECONDS_TO_ANSWER} s"
        raise UsageError(f"Cannot use {shown}: {hide(cause, uri)}. {_advice(uri, error)}") from None
    if schema:
        require_usable(uri, schema)
    return schema


def _ask(uri: str, answer: "Future[Schema | None]") -> None:
    try:
        if is_database(uri):
            answer.set_result(read_schema(uri))
        else:
            os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
            MlflowClient(uri).search_experiments(max_results=1)
            answer.set_result(None)
    except Exception as error:
        answer.set_exception(error)


def _first_cause(error: BaseException) -> str:
    while (earlier := error.__cause__ or error.__context__) and not isinstance(earlier, ValueError):
        error = earlier
    return str(error).partition("\n")[0][:300].rstrip(".")


def _advice(uri: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"Run: {pip_command('install', _DRIVERS.get(error.name, error.name))}"
    if sqlite_file(uri) and re.search("not a database|malformed", str(error)):
        return "Put a backup in its place, or move it away to start a new store."
    if sqlite_file(uri):
        return "Check that it is a file that you may read, and that no other program keeps it locked."
    if isinstance(error, MlflowException) and error.error_code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
        return "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN."
    return "Start the server, or correct MLFLOW_TRACKING_URI."
