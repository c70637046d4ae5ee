"""Writes into a spool how its run ended, also if none of its processes lived to do so."""

from recbench.credentials import hide, hide_in_logs
from recbench.supervisor.probe import noted_failure
from recbench.supervisor.shipping import merge_rank_files
from recbench.tracking.disk import write_whole
from recbench.tracking.failures import Failure, first_failure
from recbench.tracking.spool import Spool

_FAILURE_TAG = "recbench.failure"


def end_run(spool: Spool, failure: Failure | None) -> None:
    if failure:
        _store_failure(spool, failure)
    spool.end(failure.status if failure else "FINISHED")


def finalize_spool(spool: Spool) -> None:
    """Readies the spool of a run that is over for its upload. Doing so again changes nothing."""
    record = spool.read_record()
    if record.status == "FINISHED":
        return
    parts = {rank: part for rank in range(1, record.ranks) if (part := spool.part(rank)).exists()}
    last_write = max(path.stat().st_mtime for path in [spool.record_file, *spool.path.glob("*.steps")])
    noted = list(filter(None, (noted_failure(parts.get(rank, spool), rank) for rank in range(record.ranks))))
    failure = first_failure(noted) if noted else None
    if record.status == "RUNNING":
        spool.end(failure.status if failure else "KILLED", last_write)
    if failure and _FAILURE_TAG not in record.tags:
        _store_failure(spool, failure)
    for rank, part in parts.items():
        if not part.is_written():
            merge_rank_files(part, spool, rank)
            part.remove()
    hide_in_logs(spool.artifacts)  # The process that does so may have died too.


def _store_failure(spool: Spool, failure: Failure) -> None:
    spool.free_reserve()
    write_whole(spool.artifacts / "failure.txt", hide(f"{failure}\n"))
    record = spool.read_record()
    record.tags |= {"recbench.failed_rank": str(failure.rank), _FAILURE_TAG: failure.headline}
    spool.write_record(record)
