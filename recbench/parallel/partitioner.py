"""Makes TorchRec's planner quick on many ranks, without changing its plan.

It deep-copies each proposal that beats the best so far, which takes half a minute for 100 tables on 128 ranks.
"""

from copy import copy
from typing import Any

from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner
from torchrec.distributed.planner.types import Shard


class QuickPartitioner(GreedyPerfPartitioner):
    def partition(self, *args: Any, **kwargs: Any) -> list[Any]:
        return _Placed(super().partition(*args, **kwargs))


class _Placed(list):
    def __deepcopy__(self, _: object) -> list[Any]:
        """Later proposals change only the shards' ranks."""
        options = list(map(copy, self))
        for option in options:
            option.shards = [Shard(**vars(shard)) for shard in option.shards]
        return options
