"""The options of `patch_loss` are applied or refused. These are also the canaries of `after_this_backward`."""

import copy

import pytest
import torch
from algorithms.algorithm_support import assert_same_weights, batches
from test_patch_loss import formula
from transformers_support import arguments, samples, tiny, transformers, with_lora

from agron_kernels.integrations.transformers import FusedTrainer, patch_loss


def with_replaced_forward(model, batch):
    model.forward = lambda input_ids, **_: model.model(input_ids).last_hidden_state @ model.lm_head.weight.T
    return model(**batch)


def with_only_the_head_trained(model, batch):
    model.model.requires_grad_(False)
    return with_replaced_forward(model, batch)


def after_ordinary_training(model, batch):
    model(**batch).loss.backward()
    return model(**batch).logits


BYPASSES = {
    "labels withheld": lambda model, batch: model(batch["input_ids"]).logits,
    "loss unused": lambda model, batch: model(**batch).logits,
    "backbone": lambda model, batch: model.model(batch["input_ids"]).last_hidden_state,
    "backbone.forward": lambda model, batch: model.model.forward(batch["input_ids"], return_dict=False)[0],
    "lora": lambda model, batch: with_lora(model, "q_proj")(**batch).logits,
    "copy": lambda model, batch: copy.deepcopy(model)(**batch).logits,
    "forward replaced": with_replaced_forward,
    "head only": with_only_the_head_trained,
    "later": after_ordinary_training,
}


def refused():
    return pytest.raises(RuntimeError, match="trained on another loss than its own")


@pytest.mark.parametrize("option", ["z_weight", "label_smoothing"])
@pytest.mark.parametrize("bypass", BYPASSES)
def test_each_way_around_the_loss_is_refused(bypass, option):
    total = BYPASSES[bypass](patch_loss(tiny(), **{option: 0.1}), batches(1)[0]).sum()
    with refused():
        total.backward()


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("fuse_linear", [False, True])
def test_training_on_the_loss_is_not_refused(fuse_linear, compiled):
    model, stock, (batch,) = patch_loss(tiny(), z_weight=0.1, fuse_linear=fuse_linear), tiny(), batches(1)
    batch["use_cache"] = False
    if compiled:
        model = torch.compile(model, backend="aot_eager", fullgraph=True)
    else:
        model.activation_checkpointing_enable()
    for loss in [model(**batch).loss.mul_(2) for _ in range(2)]:
        loss.backward()
    (model(**batch).loss + 0 * model.model(batch["input_ids"])[0].sum()).backward()
    (5 * formula(stock, batch, 0.1)).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, stock)), rtol=1e-4, atol=1e-4)
    if not compiled:
        model(**batch)
        model.eval()(**batch).logits.sum().backward()
        patch_loss(model).train()(**batch).logits.sum().backward()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_model_that_is_compiled_after_the_patch_is_refused_too(backend):
    model = torch.compile(patch_loss(tiny(), z_weight=0.1), backend=backend, fullgraph=True)
    for _ in range(2):
        with refused():
            model(batches(1)[0]["input_ids"], use_cache=False).logits.sum().backward()


def test_training_in_evaluation_mode_is_refused_only_if_it_loses_the_z_term():
    model, (batch,) = patch_loss(tiny(), z_weight=0.1).eval(), batches(1)
    for call in (model, torch.compile(model, backend="aot_eager", fullgraph=True)):
        loss = call(**batch, use_cache=False).loss
        with pytest.raises(RuntimeError, match=r"call model\.train\(\)"):
            loss.backward()
    assert all(p.grad is None for p in model.parameters())
    patch_loss(model, label_smoothing=0.1)(**batch).loss.backward()
    assert model.lm_head.weight.grad.any()


@pytest.mark.parametrize("cls", [transformers.Trainer, FusedTrainer])
def test_compute_loss_func_is_refused_before_a_weight_changes(cls, tmp_path):
    def own(outputs, labels, **_):
        return outputs.logits.square().mean()

    model = patch_loss(tiny(), z_weight=0.1)
    with refused():
        cls(model, arguments(tmp_path), train_dataset=samples(), compute_loss_func=own).train()
    assert_same_weights(model, tiny(), atol=0)


def test_a_copy_of_the_embeddings_does_not_copy_the_model():
    model, memo = patch_loss(tiny(), z_weight=0.1), {}
    copy.deepcopy(model.get_input_embeddings(), memo)
    assert id(model) not in memo


def test_a_subclass_of_fused_trainer_with_a_loss_of_its_own_is_refused(tmp_path):
    class OwnLoss(FusedTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).logits.square().mean()

    model = tiny()
    with refused():
        OwnLoss(model, arguments(tmp_path, max_steps=1), train_dataset=samples(), z_weight=0.1).train()
    assert not any(module._forward_hooks for module in model.modules())


def test_trls_sft_trainer_is_refused(tmp_path):
    trl, datasets, tokenizers = (pytest.importorskip(name) for name in ("trl", "datasets", "tokenizers"))
    from transformers import PreTrainedTokenizerFast

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "end": 1}, "pad"))
    trainer = trl.SFTTrainer(
        patch_loss(tiny(), z_weight=1.0),
        trl.SFTConfig(str(tmp_path), max_steps=1, use_cpu=True, bf16=False, save_strategy="no"),
        train_dataset=datasets.Dataset.from_dict({"input_ids": torch.randint(2, 19, (4, 6)).tolist()}),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end"),
    )
    with refused():
        trainer.train()
