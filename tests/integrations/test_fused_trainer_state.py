"""FusedTrainer keeps the live weights and every average, and refuses a bad checkpoint before it loads any of it."""

import math

import pytest
import torch
from algorithms.algorithm_support import assert_same_weights
from faults import corrupted, frozen
from torch import nn
from transformers_support import arguments, samples, tiny

import agron_kernels as ak
from agron_kernels.integrations import _trainer_state
from agron_kernels.integrations.transformers import FusedTrainer

SAVING = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}


def test_evaluation_does_not_disturb_a_schedule_free_optimizer(tmp_path):
    pytest.importorskip("schedulefree")

    def trained(**options):
        evaluation = {"eval_strategy": "steps", "eval_steps": 4, "max_steps": 12, "gradient_accumulation_steps": 1}
        args = arguments(tmp_path, optim="schedule_free_adamw", learning_rate=0.01, **evaluation)
        trainer = FusedTrainer(tiny(), args, train_dataset=samples(), eval_dataset=samples(2), **options)
        trainer.train()
        return trainer.model

    assert_same_weights(trained(ema_decay=0.9), trained(), atol=0)


def with_our_optimizer(folder, model=None, args=SAVING, **options):
    model = model or tiny()
    ema = ak.EMA(model, 0.9)
    optimizers = ak.AdamW(model.parameters(), 0.01, ema=ema), None
    return FusedTrainer(
        model, arguments(folder, **args), train_dataset=samples(), optimizers=optimizers, **options
    ), ema


@pytest.mark.parametrize("ema_decay", [None, 0.5])
def test_the_optimizers_average_is_saved_and_resumes(tmp_path, ema_decay):
    (whole, truth), (resumed, ema) = (with_our_optimizer(tmp_path, ema_decay=ema_decay) for _ in range(2))
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-2"))
    assert ema.num_updates == 4 and frozen(ema.state_dict()) == frozen(truth.state_dict())
    (tmp_path / "checkpoint-2" / _trainer_state.OPTIMIZER_EMA_FILE_NAME).unlink()
    resumed.args.max_steps = 3
    resumed.train(str(tmp_path / "checkpoint-2"))  # without a saved average, it starts from the checkpoint's weights
    start = type(resumed.model).from_pretrained(tmp_path / "checkpoint-2").lm_head.weight
    assert ema.num_updates == 1
    torch.testing.assert_close(ema.shadow["lm_head.weight"], 0.9 * start + 0.1 * resumed.model.lm_head.weight)


def test_a_non_finite_step_leaves_the_optimizers_average_alone(tmp_path):
    model = tiny()
    model.lm_head.weight.register_hook(lambda grad: grad * math.inf)
    trainer, ema = with_our_optimizer(tmp_path, model, {"max_steps": 1})
    with pytest.warns(UserWarning, match="skipped step 1"):
        trainer.train()
    assert ema.num_updates == 0
    assert_same_weights(model, tiny(), atol=0)


class Reached(Exception):
    """Trainer has begun to load the checkpoint."""


@pytest.mark.parametrize("file", [_trainer_state.FILE_NAME, _trainer_state.OPTIMIZER_EMA_FILE_NAME])
def test_a_corrupted_file_is_refused_before_trainer_loads_anything(tmp_path, file):
    def reached(*_):
        raise Reached

    trainer, ema = with_our_optimizer(tmp_path, nn.Linear(2, 1), {"max_steps": 1}, ema_decay=0.5, noise_std=0.1)
    trainer._begin()
    trainer.save_model(folder := str(tmp_path / "saved"))
    trainer._load_from_checkpoint = reached
    path, accepted = tmp_path / "saved" / file, 0
    good, before = torch.load(path, weights_only=True), frozen(ema.state_dict())
    for description, state in corrupted(good):
        torch.save(state, path)
        with pytest.raises((TypeError, ValueError, Reached)) as caught:
            trainer.train(folder)
        assert frozen(ema.state_dict()) == before, description
        if caught.type is Reached:  # then the rest of the load must succeed too
            accepted += 1
            trainer._load_averages(_trainer_state.load(folder), trainer.ema)
            before = frozen(ema.state_dict())
    assert 0 < accepted < 20
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match=f"cannot read .*{file}"):
        trainer.train(folder)


def test_a_failed_save_keeps_the_earlier_file(tmp_path, monkeypatch):
    def half_written(_, path):
        with open(path, "wb"):
            raise OSError("no space left")

    ema = ak.EMA(nn.Linear(2, 1))
    _trainer_state.save(str(tmp_path), None, ema, True)
    monkeypatch.setattr(torch, "save", half_written)
    with pytest.raises(OSError, match="no space"):
        _trainer_state.save(str(tmp_path), None, ak.EMA(nn.Linear(2, 1)), True)
    assert frozen(_trainer_state.load(str(tmp_path))["ema"]) == frozen(ema.state_dict())
    assert [path.name for path in tmp_path.iterdir()] == [_trainer_state.FILE_NAME]
