"""What a machine offers: its limits, and finding, opening and sharing GPUs, with CUDA's answers injected."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from orchestrator.driver.plan import make_plan
from orchestrator.errors import UserError
from orchestrator.runtime import capacity, machine, worker
from orchestrator.runtime.machine import Machine, this_machine
from tests.toys import toy_study

L4 = SimpleNamespace(name="L4", total_memory=24e9, major=8, minor=9)
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12020)."


@pytest.fixture
def cuda(monkeypatch, tmp_path):
    """Two GPUs and no nvidia-smi. Returns the caps that are set on memory."""
    caps, ones = [], torch.ones
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(machine, "NVIDIA_DEVICE", tmp_path)
    monkeypatch.setattr(torch, "ones", lambda size, device: ones(size))
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "127.0.0.1")
    answers = {"init": None, "set_device": None, "device_count": 2, "get_device_properties": L4}
    for name, answer in (answers | {"get_arch_list": ["sm_75", "sm_90"]}).items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda *cap: caps.append(cap))
    return caps


def raising(text):
    def function(*_, **__):
        raise RuntimeError(text)

    return function


def test_gpus_are_found_by_the_device_or_by_the_driver(cuda, monkeypatch, tmp_path):
    assert this_machine().gpus == (("L4", 24e9),) * 2
    monkeypatch.setattr(machine, "NVIDIA_DEVICE", tmp_path / "absent")
    monkeypatch.setattr(machine, "NVIDIA_DRIVER", None)  # This program stands in for a library that loads.
    assert len(this_machine().gpus) == 2
    monkeypatch.setattr(machine, "NVIDIA_DRIVER", "absent.so")
    assert not this_machine().gpus


def test_a_driver_that_torch_cannot_use_is_explained(cuda, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "init", raising(OLD_DRIVER))
    assert not this_machine().gpus
    assert OLD_DRIVER in capsys.readouterr().err


@pytest.mark.parametrize(
    ("call", "cause"), [("cuda.init", OLD_DRIVER), ("ones", "no kernel image is available")]
)
def test_a_worker_refuses_a_gpu_that_torch_cannot_use(cuda, monkeypatch, call, cause):
    monkeypatch.setattr(f"torch.{call}", raising(cause))
    with pytest.raises(UserError, match=r"resources\.gpus=0") as refusal:
        worker.open_gpu(0, 1)
    assert cause in str(refusal.value)


def test_the_shares_of_a_gpu_fit_in_it_with_their_contexts(cuda):
    assert worker.open_gpu(1, 1) == torch.device("cuda:1") and not cuda
    worker.open_gpu(0, 0.25)
    ((cap, device),) = cuda
    assert device == torch.device("cuda:0")
    assert 4 * (cap * L4.total_memory + worker.CUDA_CONTEXT_BYTES) == pytest.approx(L4.total_memory)


@pytest.mark.parametrize(
    ("cpus", "memory", "keys", "slots"),
    [
        (16, 80e9, {"repeats": 40}, 3),
        (2, 80e9, {"repeats": 40}, 2),
        (16, 2e9, {"repeats": 40}, 1),
        (16, 80e9, {"repeats": 2}, 2),
        (16, 80e9, {"repeats": 40, "resources": {"gpus": 1}}, 1),
    ],
)
def test_trials_share_a_gpu_as_far_as_cores_memory_and_need_go(
    toy_images, monkeypatch, cpus, memory, keys, slots
):
    monkeypatch.setattr(capacity, "MOST_TRIALS_PER_GPU", 3)
    monkeypatch.setattr(
        "orchestrator.driver.plan.this_machine", lambda: Machine(cpus, 64e9, (("GPU", memory),))
    )
    planned = make_plan(toy_study(toy_images, **keys)).capacity
    assert (planned.slots, planned.resources.gpus) == (slots, pytest.approx(1 / slots, abs=0.01))


@pytest.mark.parametrize(
    ("files", "limited"),
    [
        ({"cpu.max": "150000 100000\n", "memory.max": "1000000\n"}, True),
        (
            {
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1000000",
            },
            True,
        ),
        ({"cpu.max": "max 100000\n", "memory.max": "max\n"}, False),
        (
            {
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "9" * 18,
            },
            False,
        ),
    ],
)
def test_a_containers_limits_hold(tmp_path, monkeypatch, files, limited):
    monkeypatch.setattr(machine, "CGROUP", tmp_path)
    whole = this_machine()
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    assert this_machine() == (Machine(1, 10**6, whole.gpus) if limited else whole)


def test_loading_the_libraries_does_not_start_cuda():
    """It would fix the visible GPUs before a worker has been told which are its own."""
    script = """
import torch
calls = []
torch._C._cuda_getDeviceCount = torch._C._cuda_init = lambda: calls.append(1) or 0
import orchestrator.runtime.preload
assert not calls
torch.cuda.is_available()
assert calls or not torch.version.cuda
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_planning_imports_no_ray_and_without_gpus_no_torch():
    script = """
import sys, orchestrator.driver.plan, orchestrator.runtime.machine as machine
machine.this_machine()
assert "ray" not in sys.modules and ("torch" not in sys.modules or machine._may_have_gpus())
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_ray_can_make_an_actor_of_a_rank():
    """It evaluates every method's annotations, so none may name what is imported only for type checking."""
    assert worker.ray.remote(worker.Rank).remote
