"""A canary for each private name of PyTorch. If one fails under a new torch, torch_compat.py needs an update."""

import ast
import inspect
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import agron_kernels as ak
from agron_kernels._core import torch_compat


def source_of(*path):
    return Path(torch.__file__).parent.joinpath(*path).read_text(encoding="utf-8")


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_every_name_has_a_canary():
    tree, tests = ast.parse(inspect.getsource(torch_compat)), Path(__file__).read_text()
    names = [node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    names += [node.target.id for node in tree.body if isinstance(node, ast.AnnAssign)]
    names += [node.targets[0].id for node in tree.body if isinstance(node, ast.Assign)]
    assert [name for name in names if not name.startswith("_") and f"torch_compat.{name}" not in tests] == []


@pytest.mark.parametrize("renamed", [False, True])
@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_is_noticed(pre_dispatch, renamed, monkeypatch):
    assert torch_compat._count_dispatch_modes and torch_compat._pre_dispatch_modes
    if renamed:
        monkeypatch.setattr(torch_compat, "_count_dispatch_modes", None)
    seen = []
    make_fx(lambda x: seen.append(torch_compat.is_make_fx_tracing()) or x, pre_dispatch=pre_dispatch)(torch.ones(1))
    assert seen == [True] and not torch_compat.is_make_fx_tracing()


def test_saved_tensor_hooks_are_noticed_or_assumed(monkeypatch):
    assert not torch_compat.may_have_saved_tensor_hooks()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t):
        assert torch_compat.may_have_saved_tensor_hooks()
    monkeypatch.setattr(torch_compat, "_saved_tensor_hooks", None)
    assert torch_compat.may_have_saved_tensor_hooks()


def test_a_backward_pass_knows_whether_it_retains_the_graph():
    y, seen = 2 * torch.ones((), requires_grad=True), []
    y.register_hook(lambda _: seen.append(torch_compat.may_run_backward_again()))
    y.backward(retain_graph=True), y.backward()
    assert seen == [True, False]


def test_a_flop_counter_is_noticed():
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False):
        assert torch_compat.is_counting_flops()
    assert not torch_compat.is_counting_flops()


def test_a_subclass_can_act_as_a_plain_tensor():
    marked = torch.ones(1).as_subclass(type("Marked", (torch.Tensor,), {}))
    with torch_compat.without_subclass_overrides():
        assert type(marked + 1) is torch.Tensor
    assert type(marked + 1) is type(marked)


def test_names_that_only_a_gpu_build_can_run():
    assert "_cuda_getCurrentRawStream" in source_of("_C", "__init__.pyi")
    assert torch_compat.stall_function(torch.cuda) and torch_compat.stall_function(torch.cpu) is None
    if torch.cuda.is_available():
        assert torch_compat.current_cuda_stream(torch.device("cuda", 0)) == torch.cuda.current_stream(0).cuda_stream


def test_the_values_of_a_sparse_tensor_are_its_own():
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (3,), check_invariants=True)
    torch_compat.sparse_values(sparse).mul_(2)
    assert sparse.to_dense().tolist() == [6, 0, 0]


def test_a_write_through_a_view_raises_the_version():
    before = torch_compat.version_of(t := torch.ones(2))
    t[:1].add_(1)
    assert torch_compat.version_of(t) > before


def test_a_dynamic_size_compiles_once():
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph, dynamic=False)
    for size in (5, 7):
        torch_compat.mark_size_dynamic(x := torch.ones(size), 0)
        compiled(x)
    assert len(graphs) == 1


def test_a_function_can_be_kept_from_the_compiler():
    seen = []
    note = torch_compat.never_compiled(lambda: seen.append(torch.compiler.is_compiling()))
    torch.compile(lambda x: note() or x + 1, backend="eager")(torch.ones(1))
    assert seen == [False] and hasattr(torch, "_disable_dynamo")


def test_the_tables_of_a_module_are_live():
    module = nn.Module()
    tables = torch_compat.child_table(module), torch_compat.parameter_table(module), torch_compat.buffer_table(module)
    module.child, module.weight = nn.ReLU(), nn.Parameter(torch.ones(1))
    module.register_buffer("kept", torch.ones(1))
    module.register_buffer("cache", torch.ones(1), persistent=False)
    assert list(map(list, tables)) == [["child"], ["weight"], ["kept", "cache"]]
    assert set(torch_compat.non_persistent_buffers(module)) == {"cache"}


def test_wrappers_keep_their_module_under_the_known_names():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    wrappers = torch.compile(nn.Linear(1, 1), backend="eager"), checkpoint_wrapper(nn.Linear(1, 1))
    assert (
        tuple(name for wrapper in wrappers for name, _ in wrapper.named_children()) == torch_compat.WRAPPED_CHILD_NAMES
    )


def test_both_ways_to_compile_a_module_are_seen():
    module = nn.Linear(1, 1)
    assert torch_compat.is_compiled(torch.compile(module, backend="eager")) and not torch_compat.is_compiled(module)
    module.compile(backend="eager")
    assert torch_compat.is_compiled(module)


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_module_hooks_are_seen(kind):
    module = nn.ReLU()
    assert not torch_compat.hook_count(module)
    getattr(module, f"register_{kind}_hook")(print)
    assert torch_compat.hook_count(module)
    assert (print in torch_compat.forward_pre_hooks(module)) == (kind == "forward_pre")
    assert (print in torch_compat.forward_hooks(module)) == (kind == "forward")


def test_a_callback_runs_after_the_whole_backward_pass():
    x, seen = torch.ones(1, requires_grad=True), []
    y = 2 * x
    y.register_hook(lambda _: torch_compat.after_this_backward(lambda: seen.append(x.grad.item())))
    y.backward()
    assert seen == [2]


def test_step_pre_hooks_are_seen():
    from torch.optim.optimizer import register_optimizer_step_pre_hook

    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    for register in (optimizer.register_step_pre_hook, register_optimizer_step_pre_hook):
        assert not torch_compat.may_have_step_pre_hooks(optimizer)
        with register(print):
            assert torch_compat.may_have_step_pre_hooks(optimizer)


def test_grad_scaler_leaves_the_unscaling_to_the_optimizer():
    weight, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", init_scale=8.0)
    optimizer = ak.AdamW([weight])
    assert isinstance(optimizer, torch_compat.HandlesGradScaler)
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    assert weight.grad == 1 and optimizer.grad_norm == 1


def test_a_scheduler_may_step_first():
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    torch_compat.silence_scheduler_order_warning(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_the_marks_of_hidden_shards():
    fsdp1 = source_of("distributed", "fsdp", "_flat_param.py") + source_of("distributed", "fsdp", "_common_utils.py")
    assert all(mark in fsdp1 for mark in torch_compat.FSDP1_MARKS)
    assert torch_compat.SHARDED_TENSOR_MARK in source_of("distributed", "_shard", "sharded_tensor", "api.py")
    assert torch_compat.DDP_OVER_TENSOR_PARALLEL_MARK in source_of("distributed", "tensor", "parallel", "ddp.py")


def test_the_shard_of_a_dtensor_is_its_own(one_rank):
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    dtensor = distribute_tensor(torch.ones(2), init_device_mesh("cpu", (1,)), [Shard(0)]).requires_grad_()
    assert torch_compat.local_shard(dtensor) is torch_compat.local_shard(dtensor)
    assert torch_compat.local_shard(dtensor).data_ptr() == dtensor.to_local().data_ptr()


def test_a_failed_forward_of_fsdp2_can_be_ended(one_rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import DTensor, init_device_mesh

    model = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,)))
    with pytest.raises(RuntimeError, match="shapes"), torch.no_grad():
        model(torch.ones(1, 3))
    torch_compat.end_failed_fsdp_forward([model])
    model.reshard()
    assert isinstance(model.weight, DTensor)


def test_the_shard_of_a_gathered_parameter_is_found(one_rank):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import init_device_mesh

    model = fully_shard(nn.Linear(2, 2), mesh=init_device_mesh("cpu", (1,)))
    shard = model.weight
    model.unshard()
    found = torch_compat.fsdp_shards({model.weight, torch.ones(1)})
    assert len(found) == 1 and found[model.weight] is shard


def test_the_options_of_ddp_are_seen(one_rank):
    from torch.distributed._composable import replicate
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    ddp = DistributedDataParallel(nn.BatchNorm1d(1))
    torch_compat.broadcast_buffers(ddp)
    assert not (torch_compat.has_communication_hook(ddp) or torch_compat.is_joining(ddp))
    ddp.register_comm_hook(None, allreduce_hook)
    ddp.join()
    assert torch_compat.has_communication_hook(ddp) and torch_compat.is_joining(ddp)
    assert torch_compat.is_composable_replica(replicate(nn.Linear(1, 1))) and not torch_compat.is_composable_replica(
        ddp
    )


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_zero_optimizer_is_found_on_the_stack(one_rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    class Looking(torch.optim.SGD):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.found = torch_compat.group_of_constructing_zero_optimizer()

    parameters = list(nn.Linear(1, 1).parameters())
    assert ZeroRedundancyOptimizer(parameters, Looking).optim.found is dist.group.WORLD
    assert Looking(parameters).found is None


def test_a_distributed_checkpoint_is_found_on_the_stack():
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    optimizer, seen = torch.optim.SGD((model := nn.Linear(1, 1)).parameters()), []
    optimizer.register_state_dict_pre_hook(lambda _: seen.append(torch_compat.is_called_by_distributed_checkpoint()))
    optimizer.state_dict(), get_optimizer_state_dict(model, optimizer)
    assert seen == [False, True]


def test_an_assert_on_the_device_raises_its_message():
    torch_compat.assert_on_device(torch.tensor(True), "yes")
    with pytest.raises(RuntimeError, match="no"):
        torch_compat.assert_on_device(torch.tensor(False), "no")


def test_a_process_group_is_found_by_its_name(one_rank):
    assert torch_compat.process_group_named(dist.group.WORLD.group_name) is dist.group.WORLD


def test_a_call_override_skips_the_hooks():
    module = nn.Identity()
    module.register_forward_pre_hook(lambda *_: pytest.fail("a hook ran"))
    vars(module)[torch_compat.CALL_OVERRIDE] = abs
    assert module(-3) == 3


def test_a_reentrant_checkpoint_keeps_its_function_on_its_node():
    output = checkpoint(torch.sin, torch.ones((), requires_grad=True), use_reentrant=True)
    assert getattr(output.grad_fn, torch_compat.RECOMPUTED_FUNCTION) is torch.sin
