import io

import pytest
import torch
from torch import nn

from orchestrator.errors import UserError
from orchestrator.training import checkpoint
from orchestrator.training.model import build
from orchestrator.training.optimizers import optimizer_for
from orchestrator.training.trial import start
from tests.toys import CPU, TINY, resolved, toy_job

VIT = {"model": "test_vit", "head_lr_scale": 10}


def test_default_decay_shrinks_weights_alike_under_every_optimiser():
    def norm_after_noise(**settings):
        torch.manual_seed(0)
        network = nn.Sequential(nn.Linear(64, 64, bias=False))
        before = network[0].weight.norm().item()
        optimizer = optimizer_for(resolved(image_size=32, head_lr_scale=1, **settings), network, network)
        for _ in range(1000):
            network[0].weight.grad = 0.002 * torch.randn(64, 64)
            optimizer.step()
        return network[0].weight.norm().item() / before

    ratios = [norm_after_noise(optimizer=name) for name in ("adamw", "adam", "sgd")]
    assert min(ratios) > 0.95 and max(ratios) / min(ratios) < 1.12
    assert all(norm_after_noise(optimizer=name, weight_decay=0.01) < 0.5 for name in ("adam", "sgd"))


def test_what_timm_exempts_is_not_decayed():
    recipe = resolved(**TINY | VIT)
    model = build(recipe, 3)
    groups, net = optimizer_for(recipe, model, model.head).param_groups, model.backbone.net
    decay = {weight: group["weight_decay"] for group in groups for weight in group["params"]}
    assert len(decay) == len(list(model.parameters()))
    assert [decay[net.pos_embed], decay[net.cls_token], decay[net.norm.weight]] == [0, 0, 0]
    assert decay[net.patch_embed.proj.weight] == decay[model.head[-1].weight] == 0.01


def test_a_first_version_checkpoint_of_a_vit_gives_each_weight_its_own_moments(tmp_path):
    job = toy_job(tmp_path, VIT | {"average": False})
    old, groups = build(job.recipe, 3), {}
    for name, weight in old.named_parameters():
        groups.setdefault((name.startswith("head"), weight.ndim > 1), []).append(weight)
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.AdamW([{"params": members} for members in groups.values()], fused=True)
    optimizer.step()
    scores = {"train_loss": 1.0, "train_accuracy": 0.5, "val_loss": 9.0, "val_accuracy": 0.0}
    state = {"network": old.state_dict(), "optimizer": optimizer.state_dict(), "scaler": {}}
    state["history"] = [scores | {"epoch": 1, "lr": 1e-3, "seconds": 1.0, "ended": 1.0}]
    torch.save(state | {"best": (old.state_dict(), torch.zeros(9, 3))}, saved := io.BytesIO())

    model, trainer = start(job, CPU)
    trainer.resume(saved.getvalue())
    for theirs, ours in zip(old.parameters(), model.parameters(), strict=True):
        torch.testing.assert_close(
            trainer.step.optimizer.state[ours], optimizer.state[theirs], atol=0, rtol=0
        )
    list(trainer.run())
    assert [epoch.epoch for epoch in trainer.history] == [1, 2]


def test_a_checkpoint_from_a_later_release_is_refused():
    torch.save({"version": checkpoint.CHECKPOINT_VERSION + 1}, saved := io.BytesIO())
    with pytest.raises(UserError, match="Upgrade orchestrate"):
        checkpoint.loads(saved.getvalue(), [])
