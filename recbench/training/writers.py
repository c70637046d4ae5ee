"""What `recbench predict` and `recbench export` write, under the data's own ids. Rank 0 writes for all ranks."""

import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from recbench.data.schema import Feature
from recbench.data.vocabulary import for_output
from recbench.embeddings.export import ids_with_rows, read_rows
from recbench.errors import UsageError
from recbench.parallel.mesh import gather_objects
from recbench.tracking.disk import is_writable
from recbench.training.module import RecModule

_CONTENTS = "export.json"
_ROWS_IN_A_GROUP = 2**17


class PredictionWriter(Callback):
    def __init__(self, output: str | Path) -> None:
        """Writes the predictions as one Parquet file, in the data's order."""
        self.output = _checked(output)
        if self.output.is_dir() or self.output.suffix.lower() not in (".parquet", ".pq"):
            raise UsageError(f"Predictions are written as one Parquet file. Give --output a .parquet, not {output}.")
        self._files = ExitStack()

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if cast(RecModule, pl_module).data.reads(self.output):
            raise UsageError(f"{self.output} is the data itself. Give another --output.")
        self._writer: pq.ParquetWriter | None = None
        self._waiting: list[pa.Table] = []
        self._rows = self._written = 0

    def on_predict_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        tables = gather_objects(outputs)
        if trainer.is_global_zero:
            self._waiting += tables
            self._rows += sum(map(len, tables))
            if self._rows - self._written >= _ROWS_IN_A_GROUP:
                self._write()

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._waiting:
            self._write()
        self._files.close()
        trainer.print(f"Wrote {self._rows:,} rows to {self.output}.")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._files.__exit__(type(exception), exception, None)

    def _write(self) -> None:
        table = pa.concat_tables(self._waiting)
        if self._writer is None:
            draft = self._files.enter_context(_drafting(self.output))
            self._writer = self._files.enter_context(pq.ParquetWriter(draft, table.schema))
        self._writer.write_table(table)
        self._waiting, self._written = [], self._rows


class Exporter(Callback):
    def __init__(self, output: str | Path) -> None:
        """Writes a folder with each table as Parquet, and the dense weights, as prediction starts."""
        self.output = _checked(output)
        if self.output.is_file() or (any(self.output.glob("*")) and not (self.output / _CONTENTS).exists()):
            raise UsageError(f"{output} is in use, and is no earlier export. Give --output a new folder.")

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        module = cast(RecModule, pl_module)
        weights = {name: values.cpu() for name, values in trainer.strategy.lightning_module_state_dict().items()}
        if not trainer.is_global_zero:
            for feature in module.data.schema.features:
                for _ in _table_parts(module, feature):
                    pass  # It has rows that rank 0 asks for.
            return
        with _drafting(self.output) as draft:
            draft.mkdir()
            tables = {feature.name: _write_table(module, feature, draft) for feature in module.data.schema.features}
            torch.save(weights, draft / "dense.pt")
            columns = module.trained_ids.columns if module.trained_ids else {}
            contents = {"model": type(module).__name__, "dense": "dense.pt", "tables": tables, "columns": columns}
            (draft / _CONTENTS).write_text(json.dumps(contents, indent=2))
        for table in tables.values():
            trainer.print(f"{self.output / table['file']}: {table['rows']:,} rows of {table['dim']} values")
        trainer.print(f"{self.output / 'dense.pt'}: {sum(each.numel() for each in weights.values()):,} dense weights")


def _write_table(module: RecModule, feature: Feature, folder: Path) -> dict[str, Any]:
    path, dim, rows = folder / f"{feature.name}.parquet", module.recommender.tables.specs[feature.name].dim, 0
    parts = _table_parts(module, feature)
    with pq.ParquetWriter(path, next(parts).schema) as writer:
        for part in parts:
            writer.write_table(part)
            rows += len(part)
    return {"file": path.name, "rows": rows, "dim": dim}


def _table_parts(module: RecModule, feature: Feature) -> Iterator[pa.Table]:
    """The first is empty, so that even a table without rows has a schema."""
    tables, vocabulary = module.recommender.tables, module.trained_ids
    held, spec = ids_with_rows(tables, feature.name), tables.specs[feature.name]
    if vocabulary:
        raw_ids = for_output(vocabulary.ids[feature.name])
        numbers = np.arange(len(raw_ids)) % (vocabulary.max_ids or max(len(raw_ids), 1))
        if held is not None:
            raw_ids, numbers = raw_ids.filter(has_row := np.isin(numbers, held)), numbers[has_row]
    else:
        numbers = np.arange(spec.rows) if held is None else held
        raw_ids = pa.array(numbers)

    def table(ids: pa.Array, rows: np.ndarray) -> pa.Table:
        return pa.table({"id": ids, "embedding": pa.FixedSizeListArray.from_arrays(rows.ravel(), spec.dim)})

    yield table(raw_ids[:0], np.zeros(0, np.float32))
    for part, rows in read_rows(tables, feature.name, numbers, module.device):
        yield table(raw_ids[part], rows)


def _checked(output: str | Path) -> Path:
    path = Path(output).expanduser()
    if not is_writable(path.absolute().parent):
        raise UsageError(f"Cannot write {output}, as that place is read-only. Give another --output.")
    return path


@contextmanager
def _drafting(path: Path) -> Iterator[Path]:
    """Where to write a file or a folder, which takes the place of `path` once it is whole."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}-", dir=path.parent) as folder:
        yield (draft := Path(folder, path.name))
        if not path.is_dir():
            draft.replace(path)
            return
        for stale in _files_of_export(path):  # Anything else there is the user's.
            stale.unlink(missing_ok=True)
        for file in draft.iterdir():
            shutil.move(file, path / file.name)


def _files_of_export(folder: Path) -> list[Path]:
    contents = folder / _CONTENTS
    tables = json.loads(contents.read_text())["tables"] if contents.exists() else {}
    return [folder / Path(table["file"]).name for table in tables.values()]
