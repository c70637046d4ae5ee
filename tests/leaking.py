"""A callback that is careless with credentials."""

import logging
import os
import subprocess

from lightning.pytorch import Callback


class Leak(Callback):
    def __init__(self, source: str, fails: bool = False, natively: bool = False):
        self.source, self.fails, self.natively = source, fails, natively

    def setup(self, trainer, module, stage):
        module.run_artifacts = lambda: {"variables": dict(os.environ)}

    def on_train_batch_start(self, trainer, module, batch, index):
        if index != 3:
            return
        print("printed", dict(os.environ), self.source)
        logging.getLogger("lightning.pytorch").error("logged %s", dict(os.environ))
        if self.natively:
            subprocess.run("env", check=True)
        if self.fails:
            raise RuntimeError(f"refused {self.source} with {os.environ['HF_TOKEN']}\n{dict(os.environ)}")
