"""How many rows a batch has. They lie along the leading axis, which scalars lack."""

from typing import Any

from jaxckpt._common.trees import by_path
from jaxckpt._errors import ConfigError
from jaxckpt._step.inputs.feed import Feed


class BatchRows:
    """Each array's row count. The largest array, at the path `main`, decides the `count`."""

    def __init__(self, batch: Any) -> None:
        leaves = by_path(Feed.of(batch).batch, "batch")
        arrays = {p: x for p, x in leaves.items() if getattr(x, "shape", ())}
        self.by_path = {path: array.shape[0] for path, array in arrays.items()}
        self.main = max(arrays, key=lambda path: arrays[path].size, default="")
        self.count = self.by_path.get(self.main, 0)

    def check_all_equal(self) -> None:
        """Raise unless all arrays have the same row count, as separate losses need."""
        if not self.by_path:
            raise ConfigError("microbatches: the batch holds no array with rows to split.")
        first, rows = next(iter(self.by_path.items()))
        for path, size in self.by_path.items():
            if size != rows:
                raise ConfigError(
                    f"microbatches: {path} has {size} rows, but {first} has {rows}. Under "
                    '"standard", give every array the same leading size, and give what is not per '
                    "row as an argument: step(state, batch, name=array)."
                )
