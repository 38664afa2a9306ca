"""The options of `patch_loss` are applied or reported. These are also the canaries of `after_this_backward`."""

import copy
import warnings

import pytest
import torch
from algorithms.algorithm_support import batches
from transformers_support import arguments, samples, tiny, with_lora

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


@pytest.mark.parametrize(("option", "name"), [("z_weight", "z-loss"), ("label_smoothing", "label smoothing")])
@pytest.mark.parametrize("bypass", BYPASSES)
def test_each_way_around_the_loss_is_reported_once(bypass, option, name):
    model = patch_loss(tiny(), **{option: 0.1})
    with pytest.warns(UserWarning, match=f"its {name} is not applied") as caught:
        BYPASSES[bypass](model, batches(1)[0]).sum().backward()
    assert len(caught) == 1


@pytest.mark.parametrize("fuse_linear", [False, True])
def test_training_on_the_loss_is_not_reported(fuse_linear):
    model, (batch,) = patch_loss(tiny(), z_weight=0.1, fuse_linear=fuse_linear), batches(1)
    model.activation_checkpointing_enable()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for loss in [model(**batch).loss.mul_(2) for _ in range(2)]:
            loss.backward()
        (model(**batch).loss + model.model(batch["input_ids"])[0].sum()).backward()
        model(**batch)
        model.eval()(**batch).logits.sum().backward()
        patch_loss(model).train()(**batch).logits.sum().backward()


def test_a_copy_of_the_embeddings_does_not_copy_the_model():
    model, memo = patch_loss(tiny(), z_weight=0.1), {}
    copy.deepcopy(model.get_input_embeddings(), memo)
    assert id(model) not in memo


def test_a_subclass_of_fused_trainer_with_a_loss_of_its_own_is_reported(tmp_path):
    class OwnLoss(FusedTrainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).logits.square().mean()

    model = tiny()
    with pytest.warns(UserWarning, match="z-loss is not applied"):
        OwnLoss(model, arguments(tmp_path, max_steps=1), train_dataset=samples(), z_weight=0.1).train()
    assert not any(module._forward_hooks for module in model.modules())


def test_trls_sft_trainer_is_reported(tmp_path):
    trl, datasets, tokenizers = (pytest.importorskip(name) for name in ("trl", "datasets", "tokenizers"))
    from transformers import PreTrainedTokenizerFast

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "end": 1}, "pad"))
    trainer = trl.SFTTrainer(
        patch_loss(tiny(), z_weight=1.0),
        trl.SFTConfig(str(tmp_path), max_steps=1, use_cpu=True, bf16=False, save_strategy="no"),
        train_dataset=datasets.Dataset.from_dict({"input_ids": torch.randint(2, 19, (4, 6)).tolist()}),
        processing_class=PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end"),
    )
    with pytest.warns(UserWarning, match="z-loss is not applied"):
        trainer.train()
