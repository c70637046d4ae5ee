"""`recbench doctor`."""

from argparse import Namespace
from collections.abc import Iterator

from recbench.credentials import hide
from recbench.install import software
from recbench.install.builds import check_builds
from recbench.install.software import Finding


def main(args: Namespace) -> int:
    if args.fetch:
        check_builds()
    problems = 0
    for finding in _findings():
        print(f"{finding.level:8}{finding.subject:10}{hide(finding.text)}", flush=True)
        if finding.fix:
            print(f"{'':18}{finding.fix}", flush=True)
        problems += finding.level == "problem"
    print(f"\n{problems} problem(s)." if problems else "\nNo problems.")
    return 1 if problems else 0


def _findings() -> Iterator[Finding]:
    yield from software.check()
    try:
        from recbench.install import store  # Late, as it needs packages that may be what is broken.
    except Exception as error:
        text = f"Not checked, as MLflow or a package beside it cannot be imported: {error}"
        yield Finding("problem", "store", text, software.repair("mlflow", str(error)))
    else:
        yield from store.check()
