"""In the profile of a patched step, only the model's layers take PyTorch's ops over the logits or a parameter."""

import agron_stand_in
import pytest
import torch
from agron_stand_in import RECIPES, AgronTrainer, Model, TrainerConfig
from algorithms.algorithm_support import VOCAB, batches

from agron_kernels._backends import extension
from agron_kernels.integrations.agron import patch
from agron_kernels.optim._orthogonal import Iteration

pytestmark = pytest.mark.skipif(extension.module is None, reason="the reference back end is made of PyTorch's ops")

WITH_OUR_OPTIMIZER = {name: recipe for name, recipe in RECIPES.items() if recipe[0] in ("adamw", "lion", "muon")}
WITH_OUR_OPTIMIZER["slow weights"] = "lamb", ["lookahead", "weight_decay_schedule"]
# The two layers, forward and backward, and the matrix products that are Muon's own formula.
SCOPES = ("aten::linear", "aten::embedding", "AddmmBackward0", "EmbeddingBackward0", "Newton-Schulz")
# Views and allocations touch no element. Mixup picks two logits of each row, and adds to their gradients.
NO_PASS = {"view", "view_as", "reshape", "_reshape_alias", "as_strided", "detach", "alias", "t", "transpose", "permute"}
NO_PASS |= {"movedim", "select", "unbind", "to", "empty_like", "new_empty", "gather", "scatter_add_"}


def is_in_scope(event):
    return event is not None and (event.name.endswith(SCOPES) or is_in_scope(event.cpu_parent))


def stock_passes(optimizer, recipe):
    """Of five steps, after a first that has allocated the state. Only logits and parameters have VOCAB as a size."""
    run = AgronTrainer(Model(), optimizer, algorithms=recipe, config=TrainerConfig(max_steps=6, grad_clip=0.01))
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True)

    def data():
        first, *rest = batches(6)
        yield first
        with profile:
            yield from rest

    run.fit(data())
    ops = [event for event in profile.events() if event.name.startswith("aten::")]
    assert run.step == 6 and sum(event.name == "aten::linear" for event in ops) >= 5
    large = [op for op in ops if any(VOCAB in shape for shape in op.input_shapes)]
    return {op.name.removeprefix("aten::") for op in large if not is_in_scope(op)} - NO_PASS


@pytest.mark.parametrize("name", WITH_OUR_OPTIMIZER)
def test_a_patched_step_makes_no_stock_pass(name, monkeypatch):
    monkeypatch.setattr(Iteration, "apply_", torch.profiler.record_function("Newton-Schulz")(Iteration.apply_))
    with agron_stand_in.installed():
        patch()
        found = stock_passes(*WITH_OUR_OPTIMIZER[name])
    assert found == ({"add"} if name == "stable" else set())  # Autograd adds the gradients of its two terms.


def test_the_profile_shows_the_passes_of_a_stock_step():
    with agron_stand_in.installed():
        found = stock_passes(*RECIPES["stable"])
    assert {"_log_softmax", "_log_softmax_backward_data", "logsumexp", "linalg_vector_norm", "sqrt", "sub_"} <= found
