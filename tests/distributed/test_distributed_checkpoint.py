"""Round trips through torch.distributed.checkpoint."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from gloo_pool import on_ranks
from rank_support import (
    ADAMW,
    DECAY,
    MAX_NORM,
    Regression,
    assert_identical,
    assert_near,
    batches,
    full_step,
    run,
    seeded,
    sharded,
    whole,
)
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel as DDP

import agron_kernels as ak

FORMS = {
    "own": None,
    "by name": StateDictOptions(),
    "flat": StateDictOptions(flatten_optimizer_state_dict=True),
}


class Training:
    """Sharded unless there is one rank. Its gradients depend only on the step, so that any world can repeat them."""

    def __init__(self, seed, dtype, options):
        torch.manual_seed(seed)
        self.model, self.options = Regression().to(dtype), options
        if dist.get_world_size() > 1:
            sharded(self.model)
        self.ema = ak.EMA(self.model, DECAY, warmup="ratio", update_every=2)
        groups = [{"params": self.model.first.parameters()}, {"params": self.model.last.parameters(), "lr": 0.1 * seed}]
        self.optimizer = ak.AdamW(groups, **ADAMW, max_norm=MAX_NORM, noise_std=0.1, ema=self.ema)

    def train(self, steps):
        for step in steps:
            for p in self.model.parameters():
                grad = torch.randn(p.shape, generator=seeded(step)).to(p.dtype)
                p.grad = distribute_tensor(grad, p.device_mesh, p.placements) if isinstance(p, DTensor) else grad
            self.optimizer.step()

    def state_dict(self):
        state = {"model": self.model.state_dict(), "ema": self.ema.state_dict()}
        if self.options is None:
            return state | {"optimizer": self.optimizer.state_dict()}
        return state | {"optimizer": get_optimizer_state_dict(self.model, self.optimizer, options=self.options)}

    def load_state_dict(self, state):
        self.model.load_state_dict(state["model"])
        self.ema.load_state_dict(state["ema"])
        if self.options is None:
            self.optimizer.load_state_dict(state["optimizer"])
        else:
            set_optimizer_state_dict(self.model, self.optimizer, state["optimizer"], options=self.options)

    def tensors(self):
        parameters = list(self.model.parameters())
        moments = [t for p in parameters for t in self.optimizer.state[p].values()]
        return [whole(t).clone() for t in (*parameters, *moments, *self.ema.shadow.values(), self.ema.num_updates)]


@on_ranks(2)
def save_on_two(folder, dtype, form):
    training = Training(1, dtype, FORMS[form])
    training.train(range(3))
    dcp.save({"run": training}, checkpoint_id=folder / "checkpoint")
    then = training.tensors()
    training.train(range(3, 6))
    torch.save((then, training.tensors()), folder / f"expected{dist.get_rank()}.pt")


def resume(folder, dtype, form):
    training, (then, later) = Training(2, dtype, FORMS[form]), torch.load(folder / "expected0.pt")
    dcp.load({"run": training}, checkpoint_id=folder / "checkpoint")
    assert [t.dtype for t in training.tensors()] == [t.dtype for t in then]
    assert_identical(training.tensors(), then)
    training.train(range(3, 6))
    # Other shards sum the norm in another order, and may then round a 16-bit weight the other way.
    if dist.get_world_size() == 2:
        assert_identical(training.tensors(), later)
    elif dtype is torch.float32:
        assert_near(training.tensors(), later)


@on_ranks(1)
def resume_on_one(**arguments):
    resume(**arguments)


@on_ranks(2)
def resume_on_two(**arguments):
    resume(**arguments)


@on_ranks(3)
def resume_on_three(**arguments):
    resume(**arguments)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("form", FORMS)
def test_ema_and_adamw_go_from_two_ranks_to_any_number(form, dtype, tmp_path):
    for stage in (save_on_two, resume_on_one, resume_on_two, resume_on_three):
        stage(folder=tmp_path, dtype=dtype, form=form)


@on_ranks(3)
def test_whole_tensors_load_into_shards():
    first, second = (Training(seed, torch.bfloat16, StateDictOptions(full_state_dict=True)) for seed in (1, 2))
    first.train(range(3))
    state = first.state_dict()
    state["ema"]["shadow"] = {name: whole(t) for name, t in state["ema"]["shadow"].items()}
    second.load_state_dict(state)
    first.train([3]), second.train([3])
    assert_identical(second.tensors(), first.tensors())


@pytest.mark.parametrize("wrap", [DDP, sharded])
@on_ranks(2)
def test_a_step_loads_between_windows_and_never_loses_an_open_one_silently(wrap, tmp_path):
    step, fresh = (
        full_step(wrap(Regression()), True, accumulate=2, noise_std=0.1, loss_scale=ak.LossScale(init))
        for init in (8.0, 64.0)
    )
    run(step, batches(2))
    dcp.save({"step": step}, checkpoint_id=tmp_path / "closed")
    dcp.load({"step": fresh}, checkpoint_id=tmp_path / "closed")
    assert fresh.state_dict() == step.state_dict()

    run(step, batches(1))
    dcp.save({"step": step}, checkpoint_id=tmp_path / "open")
    with pytest.raises(ValueError, match=r"torch\.save on each rank"):
        dcp.load({"step": fresh}, checkpoint_id=tmp_path / "open")


@on_ranks(2)
def test_a_checkpoint_of_torchs_adamw_loads(tmp_path):
    model = sharded(Regression())
    theirs, ours = torch.optim.AdamW(model.parameters(), **ADAMW), ak.AdamW(model.parameters())
    model(*batches(1)[0][dist.get_rank()]).backward()
    theirs.step()
    dcp.save(get_optimizer_state_dict(model, theirs), checkpoint_id=tmp_path)
    state = get_optimizer_state_dict(model, ours)
    dcp.load(state, checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, ours, state)
    for key in ("step", "exp_avg", "exp_avg_sq"):
        assert_identical(*([optimizer.state[p][key] for p in model.parameters()] for optimizer in (ours, theirs)))
    assert ours.param_groups[0]["lr"] == ADAMW["lr"]
