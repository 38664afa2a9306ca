"""An EMA of a model under FSDP2. The forward passes that raise are the canaries of `end_failed_fsdp_forward`."""

import contextlib
import copy
import io

import pytest
import torch
from gloo_pool import on_ranks
from rank_support import assert_identical, assert_near, mesh
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

import agron_kernels as ak
from agron_kernels.ema._ema import has_other_weights, mark_weights


def models(prefetch=False):
    """A sharded model with its EMA, and whole copies with the live weights and with the averages."""
    model = nn.Sequential(nn.Linear(4, 4), nn.Embedding(10, 4), nn.Linear(4, 4), nn.Linear(4, 3))
    model.forward = lambda tokens: model[3](model[2](model[0](model[1](tokens))))
    plain = nn.Sequential(*(copy.deepcopy(model[i]) for i in (1, 0, 2, 3)))
    averaged = copy.deepcopy(plain)
    for module in (model[1], model[2], model):
        fully_shard(module, mesh=mesh())
    if prefetch:
        model[1].set_modules_to_forward_prefetch([model[2]])
    ema = ak.EMA(model, 0.5)
    for p in (*model.parameters(), *plain.parameters()):
        p.detach().add_(1)
    return model, ema, plain, averaged


def in_order(model):
    return [p for i in (1, 0, 2, 3) for p in model[i].parameters()]


@pytest.mark.parametrize(("caught_inside", "prefetch"), [(False, False), (True, True)])
@on_ranks(2)
def test_the_live_weights_return_and_train_after_a_forward_that_raised(caught_inside, prefetch):
    model, ema, plain, _ = models(prefetch)
    outer, inner = [pytest.raises(IndexError), contextlib.nullcontext()][:: -1 if caught_inside else 1]
    with outer, torch.no_grad(), ema.swapped(), inner:
        model(torch.tensor([99]))
    assert_identical(in_order(model), plain.parameters())
    outputs = [m(torch.tensor([1, 2])) for m in (model, plain)]
    assert_near(outputs[:1], outputs[1:])
    sum(outputs).sum().backward()
    assert_near([p.grad for p in in_order(model)], [p.grad for p in plain.parameters()])


@on_ranks(2)
def test_a_swap_and_an_update_after_a_forward_that_raised():
    model, ema, plain, averaged = models()
    tokens, pairs = torch.tensor([1, 2]), ema._pairs()
    with pytest.raises(IndexError):
        model(torch.tensor([99]))
    with torch.no_grad(), ema.swapped():
        assert_near([model(tokens), model(tokens)], [averaged(tokens)] * 2)
    with pytest.raises(IndexError):
        model(torch.tensor([99]))
    ema.update()
    assert ema._pairs() is pairs
    assert_near([ema.shadow["3.bias"]], [(plain[3].bias + averaged[3].bias) / 2])


@on_ranks(2)
def test_a_sharded_buffer_is_averaged_where_it_is_finite():
    model = nn.Module()
    model.register_buffer("scale", distribute_tensor(torch.ones(3), mesh(), [Shard(0)]))
    ema = ak.EMA(model, 0.5, buffers="average")
    model.scale.copy_(distribute_tensor(torch.tensor([3.0, 5.0, torch.inf]), mesh(), [Shard(0)]))
    ema.update()
    assert ema.shadow["scale"].full_tensor().tolist() == [2, 3, 1]


@on_ranks(2)
def test_all_ranks_notice_other_weights_in_one_shard():
    model, ema, _, _ = models()
    mark_weights(ema)
    with torch.no_grad():
        model(torch.tensor([1]))  # leaves the root's weights gathered
    assert not has_other_weights(ema)
    if torch.distributed.get_rank() == 1:
        model[3].bias.detach().to_local().add_(1)
    assert has_other_weights(ema)


@on_ranks(2)
def test_a_sharded_parameter_that_is_unfrozen_is_averaged():
    model, _, plain, _ = models()
    model[3].requires_grad_(False)
    ema = ak.EMA(model, 0.5, trainable_only=True)
    model[3].requires_grad_()
    ema.update()
    model[3].bias.detach().add_(2)
    ema.update()
    assert_near([ema.shadow["3.bias"]], [plain[3].bias + 1])


@pytest.mark.parametrize("part", ["ema", "optimizer"])
@on_ranks(2)
def test_a_file_with_another_ranks_shards_is_refused(part):
    def step():
        model(torch.tensor([1])).sum().backward()
        optimizer.step()

    def count():
        return ema.num_updates if part == "ema" else optimizer.state[model[3].bias]["step"]

    model, ema, _, _ = models()
    optimizer = ak.AdamW(model.parameters(), ema=ema)
    saved, files, rank = ema if part == "ema" else optimizer, [None, None], torch.distributed.get_rank()
    step()
    torch.save(saved.state_dict(), file := io.BytesIO())
    torch.distributed.all_gather_object(files, file.getvalue())
    own, others = (torch.load(io.BytesIO(files[i]), weights_only=False) for i in (rank, 1 - rank))
    step()
    with pytest.raises(ValueError, match="another rank's shard"):
        saved.load_state_dict(others)
    assert count() == 2
    saved.load_state_dict(own)
    assert count() == 1
