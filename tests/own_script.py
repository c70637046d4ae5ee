"""A user's own Lightning project. Its argument is a mishap, or `waits`, which trains until there is a file `stop`."""

import sys
import time
from pathlib import Path

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.demos import BoringModel
from torch.utils.data import DataLoader

from recbench import PerfCallback


class UntilStopped(Callback):
    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        with Path("steps").open("a") as file:
            file.write(".")
        time.sleep(0.2)
        trainer.should_stop = Path("stop").exists()


if __name__ == "__main__":
    experiment, how = sys.argv[1:]
    if how == "waits":
        callback = UntilStopped()
    else:
        from mishaps import Mishap

        callback = Mishap(how, rank=0)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    trainer = Trainer(accelerator="cpu", max_epochs=1, callbacks=[PerfCallback(experiment), callback], **quiet)
    trainer.fit(BoringModel(), DataLoader(torch.randn(2000, 32), num_workers=1))
