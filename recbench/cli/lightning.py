"""`recbench fit`, `validate`, `test`, `predict` and `export`."""

import signal
import sys
import warnings

from recbench.errors import say
from recbench.install.builds import check_builds
from recbench.runner.config import check_flags
from recbench.tracking.disk import explaining_full_disk
from recbench.tracking.failures import is_out_of_memory


def main() -> int:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    check_flags(sys.argv[2:])
    check_builds()
    from recbench.training.cli import FitCLI  # First, as this import says what to install.

    # isort: split
    from lightning.pytorch.utilities.exceptions import SIGTERMException

    # Lightning would exit with 0 after SIGTERM, and with 1 after Ctrl-C.
    try:
        with explaining_full_disk("a file"):
            FitCLI()
    except SIGTERMException:
        return 128 + signal.SIGTERM
    except SystemExit as leaving:
        if isinstance(leaving.__context__, KeyboardInterrupt):
            return 128 + signal.SIGINT
        raise
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(cause := f"{type(error).__name__}: {error}".partition("\n")[0]):
            raise
        say(f"Out of memory. Lower data.batch_size, or the model's sizes. {cause}")
        return 1
    return 0
