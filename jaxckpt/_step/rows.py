"""How many rows a batch has. They lie along the leading axis, which scalars lack."""

import dataclasses
from typing import Any

from jaxckpt._common.trees import by_path
from jaxckpt._errors import ConfigError


@dataclasses.dataclass(frozen=True)
class BatchRows:
    count: int
    path: str  # Of the array that decides it: the largest, which is surely per row.
    differing: dict[str, int]  # The arrays with another leading size, by path.

    @classmethod
    def of(cls, batch: Any) -> "BatchRows":
        arrays = {p: x for p, x in by_path(batch, "batch").items() if getattr(x, "shape", ())}
        path = max(arrays, key=lambda path: arrays[path].size, default="")
        count = arrays[path].shape[0] if arrays else 0
        return cls(count, path, {p: x.shape[0] for p, x in arrays.items() if x.shape[0] != count})


def common_rows(batch: Any) -> int:
    """The rows that every array has, as they must if the batch is to be split."""
    rows = BatchRows.of(batch)
    if not rows.path:
        raise ConfigError("microbatches: the batch holds no array with rows to split.")
    for path, size in rows.differing.items():
        raise ConfigError(
            f"microbatches: {rows.path} has {rows.count} rows, but {path} has {size}. Give every "
            "array the same leading size, and put what is not per row in model_state."
        )
    return rows.count
