"""What only a GPU shows of `patch_loss` and `FusedTrainer`: rows that cost nothing, and tensors on two devices."""

import contextlib
import importlib.util
from types import SimpleNamespace

import devices
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from agron_kernels.integrations._trainer_logs import Tally

pytestmark = [pytest.mark.gpu, pytest.mark.deselect_if(not devices.HAS_GPU, reason="needs a GPU or the pretend one")]
needs_transformers = pytest.mark.deselect_if(not importlib.util.find_spec("transformers"), reason="needs Transformers")
FEATURES, CLASSES = 8, 32


def model_of(kind, events):
    import transformers

    class Base(transformers.PreTrainedModel):
        def __init__(self):
            super().__init__(transformers.PreTrainedConfig())
            self.loss_type = "ForCausalLM"
            self.embedding, self.lm_head = nn.Embedding(CLASSES, FEATURES), nn.Linear(FEATURES, CLASSES, bias=False)

        def get_output_embeddings(self):
            return self.lm_head

        def logits(self, ids):
            events.append("backbone")
            return self.lm_head(self.embedding(ids))

    class Causal(Base):
        def forward(self, ids, labels):
            return {"loss": self.loss_function(self.logits(ids), labels, CLASSES)}

    class Masked(Base):
        def forward(self, ids, labels):
            return {"loss": F.cross_entropy(self.logits(ids).view(-1, CLASSES), labels.view(-1))}

    with devices.gpu_by_default():
        return (Causal if kind == "causal" else Masked)().train()


class Products(TorchDispatchMode):
    multiplications = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            left, right = [t for t in args if isinstance(t, torch.Tensor)][-2:]
            self.multiplications += left.numel() * right.shape[1]
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def only_waiting_for_events(events, monkeypatch):
    """Any other host sync raises. The pretend device has no events, and nothing to wait for."""

    def record_event(stream):
        events.append("record")
        event = None if devices.IS_PRETEND else record(stream)
        return SimpleNamespace(synchronize=lambda: events.append("wait") or (event and event.synchronize()))

    record = torch.cuda.Stream.record_event
    monkeypatch.setattr(torch.cuda.Stream, "record_event", record_event)
    if devices.IS_PRETEND:
        monkeypatch.setattr(
            torch.cuda, "current_stream", lambda _=None: SimpleNamespace(record_event=lambda: record_event(0))
        )
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_transformers
@pytest.mark.parametrize(("kind", "targets"), [("causal", 4), ("masked", 5), ("masked", 0)])
def test_ignored_rows_cost_no_products_and_the_wait_comes_after_the_backbone(kind, targets, monkeypatch):
    from agron_kernels.integrations.transformers import patch_loss

    events = []
    model = patch_loss(model_of(kind, events), fuse_linear=True)
    ids, labels = torch.randint(CLASSES, (2, 12)), torch.full((2, 12), -100)
    if targets:
        labels[0, 7:10], labels[1, :2] = ids[0, 7:10], ids[1, :2]
    given = ids.cuda(), labels.cuda()
    with only_waiting_for_events(events, monkeypatch), Products() as products:
        (loss := model(*given)["loss"]).backward()
    assert events == ["record", "backbone", "wait"]
    assert products.multiplications == 3 * max(targets, 1) * FEATURES * CLASSES

    table, head = (p.detach().cpu().double().requires_grad_() for p in model.parameters())
    logits, labels = (table[ids[:, :-1]] @ head.T, labels[:, 1:]) if kind == "causal" else (table[ids] @ head.T, labels)
    (truth := F.cross_entropy(logits.mT, labels, reduction="sum") / max(targets, 1)).backward()
    found = [t.detach().cpu().double() for t in (loss, *(p.grad for p in model.parameters()))]
    torch.testing.assert_close(found, [truth.detach(), table.grad, head.grad], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("own", "optimizers"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_the_logs_take_the_results_of_an_optimizer_on_another_device(own, optimizers):
    tally = Tally(torch.device(own))
    for norm in (2.0, 3.0):
        tally.note_step(torch.tensor(norm, device=optimizers), torch.tensor(True, device=optimizers))
    assert tally.take_skipped() == 2 and tally.grad_norm.item() == 3
