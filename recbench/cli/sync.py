"""`recbench sync`."""

from argparse import Namespace

from recbench.cli.terminal import log, results, text
from recbench.tracking.location import tracking_uri
from recbench.tracking.uploader import sync


def main(args: Namespace) -> int:
    found = set()
    for result, sentence in sync(tracking_uri(), args.redirect):
        found.add(result)
        if result == "uploaded":
            results().print(text(f"Uploaded {sentence}"), soft_wrap=True)
        else:
            log.print(text(sentence))
    if found <= {"alive"}:
        print("There is nothing to upload.")
    return 1 if "kept" in found else 0
