"""Every node seems to have working GPUs, and trains on its CPU."""

import torch

from orchestrator.runtime import machine, worker

machine._gpus = lambda: (("fake", 16 * 10**9),)
worker.open_gpu = lambda index, share: torch.device("cpu", index)
