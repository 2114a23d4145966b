"""The ranks of a data-parallel trial. A trial on one worker has a single rank."""

import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel


@dataclass(frozen=True)
class DistributedContext:
    rank: int = 0
    size: int = 1

    def now(self) -> float:
        """The first rank's clock. All ranks then stop, save and report at the same step, with nothing pending."""
        if self.size == 1:
            return time.time()
        clock = torch.tensor(time.time(), dtype=torch.float64)
        distributed.broadcast(clock, 0)
        return clock.item()

    def share(self, count: int) -> slice:
        """This rank's part of `count` rows. The parts hold each row once, without padding."""
        return slice(count * self.rank // self.size, count * (self.rank + 1) // self.size)

    def batch_share(self, count: int) -> tuple[slice, float]:
        """This rank's part of a batch, and the weight of each of its images.

        Batch norm needs two images, so every rank takes the whole of a batch that is too small to deal out.
        """
        return (self.share(count), 1) if count >= 2 * self.size else (slice(None), 1 / self.size)

    def summed(self, values: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(values)
        return values

    def least(self, value: int) -> int:
        """The smallest of the ranks' values."""
        values = torch.tensor(value)
        if self.size > 1:
            distributed.all_reduce(values, distributed.ReduceOp.MIN)
        return int(values)

    def parallel(self, network: nn.Module) -> nn.Module:
        if self.size == 1:
            return network
        # A head that reads the feature map leaves the last layers of some backbones unused.
        return DistributedDataParallel(network, broadcast_buffers=False, find_unused_parameters=True)

    def align_statistics(self, network: nn.Module) -> None:
        """Give every rank the first one's batch-norm statistics, which are the ones that get saved."""
        for buffer in network.buffers() if self.size > 1 else ():
            distributed.broadcast(buffer, 0)


SINGLE_RANK = DistributedContext()


def accumulating(network: nn.Module, more_to_come: bool) -> AbstractContextManager[object]:
    """Puts off the exchange of gradients until the last micro-batch of a batch."""
    held_back = more_to_come and isinstance(network, DistributedDataParallel)
    return network.no_sync() if held_back else nullcontext()  # type: ignore[operator]
