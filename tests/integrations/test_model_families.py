"""Encoder-decoders and masked language models, most of which call `F.cross_entropy` themselves."""

import copy
import os
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from algorithms.algorithm_support import VOCAB, batches
from test_fused_trainer import Trainer, assert_same_run, make, trained  # noqa: F401
from test_patch_loss import assert_same_training, both_ways, through_pickle
from transformers_support import transformers

from agron_kernels.integrations.transformers import FusedTrainer, patch_loss

# ruff: noqa: F811
TOKENS = {"vocab_size": VOCAB, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
BERT = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
STILL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "initializer_range": 0.3}
BART = {"d_model": 16, "dropout": 0.0, "init_std": 0.3, "decoder_start_token_id": 1} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
SPEECH = {"num_mel_bins": 4, "max_source_positions": 4, "begin_suppress_tokens": None}
FAMILIES = {
    "t5": ("T5ForConditionalGeneration", T5 | {"decoder_start_token_id": 1}),
    "bart": ("BartForConditionalGeneration", BART),
    "bart decoder": ("BartForCausalLM", BART),
    "whisper": ("WhisperForConditionalGeneration", BART | SPEECH),
    "bert": ("BertForMaskedLM", BERT | STILL),
    "roberta": ("RobertaForMaskedLM", BERT | STILL),
    "distilbert": (
        "DistilBertForMaskedLM",
        {"dim": 16, "n_layers": 1, "n_heads": 2, "dropout": 0.0, "attention_dropout": 0.0},
    ),
    "modernbert": ("ModernBertForMaskedLM", BERT | {"initializer_range": 0.3, "cls_token_id": 1, "sep_token_id": 2}),
}
each_family = pytest.mark.parametrize("family", FAMILIES)


def tiny(family):
    torch.manual_seed(0)
    cls = getattr(transformers, FAMILIES[family][0])
    model = cls(cls.config_class(**TOKENS, **FAMILIES[family][1])).train()
    for bias in (model.get_output_embeddings().bias, getattr(model, "final_logits_bias", None)):
        if bias is not None:
            torch.nn.init.normal_(bias)
    return model


def batches_of(family, count):
    found = batches(count)
    for batch in found:
        if family in (
            "t5",
            "bart",
            "whisper",
        ):  # as the collators give them, since Trainer's smoothing hides the labels
            batch["decoder_input_ids"] = F.pad(batch["input_ids"][:, :-1], (1, 0), value=1)
        if family == "whisper":
            batch["input_features"] = F.one_hot(batch.pop("input_ids") % 4, 4).mT.float()
            del batch["attention_mask"]
    return found


def data(family):
    rows = [{key: rows[i] for key, rows in batch.items()} for batch in batches_of(family, 6) for i in range(2)]
    return {"train_dataset": rows, "eval_dataset": rows[:4]}


def formula(model, batch, z_weight, label_smoothing=0.0):
    logits, target = model(**batch).logits.double(), batch["labels"]
    z = logits[target != -100].logsumexp(-1).square().mean()
    return (F.cross_entropy(logits.mT, target, label_smoothing=label_smoothing) + z_weight * z).float()


@both_ways
@each_family
def test_loss_and_gradients(family, fuse_linear):
    model, stock = patch_loss(tiny(family), z_weight=0.1, label_smoothing=0.2, fuse_linear=fuse_linear), tiny(family)
    (batch,) = batches_of(family, 1)
    batch.pop("decoder_input_ids", None)  # so that the model makes them from the marked labels
    outputs = model(**batch)
    assert (outputs.logits is None) == fuse_linear
    assert all(type(value) is torch.Tensor for value in outputs.values() if isinstance(value, torch.Tensor))
    assert_same_training(model, outputs.loss, stock, formula(stock, batch, 0.1, 0.2), rtol=1e-4, atol=1e-5)
    outputs = model.eval()(**batch)
    torch.testing.assert_close((outputs.loss, outputs.logits), (formula(stock, batch, 0, 0.2), stock(**batch).logits))


@each_family
@pytest.mark.parametrize("smoothing", [0, 0.2])
def test_fused_trainer_follows_the_stock_trainer(make, family, smoothing):
    args = {"label_smoothing_factor": smoothing}
    stock = trained(make(Trainer, tiny(family), args, **data(family)))
    fuses = not (smoothing and family == "bart decoder")  # whose labels only Trainer's smoothing shifts
    ours = trained(make(FusedTrainer, tiny(family), args, fuse_linear=fuses, **data(family)))
    assert (ours.fused["loss"] == ours.fused["head"] == "fused") == fuses and "forward" not in vars(ours.model)
    assert_same_run(ours, stock)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-5)


def test_it_combines_with_seq2seq_trainer(tmp_path):
    class Both(FusedTrainer, transformers.Seq2SeqTrainer):
        pass

    def run(cls, **options):
        args = transformers.Seq2SeqTrainingArguments(
            str(tmp_path), max_steps=2, per_device_train_batch_size=2, optim="sgd", learning_rate=0.1, logging_steps=1,
            label_smoothing_factor=0.1, predict_with_generate=True, generation_max_length=4, use_cpu=True,
            save_strategy="no", disable_tqdm=True,
        )  # fmt: skip
        trainer = trained(cls(tiny("t5"), args, **data("t5"), **options))
        return trainer, trainer.predict(trainer.eval_dataset)

    (ours, found), (stock, expected) = run(Both, fuse_linear=True), run(transformers.Seq2SeqTrainer)
    assert_same_run(ours, stock)
    assert found.predictions.tolist() == expected.predictions.tolist()
    assert found.metrics["test_loss"] == pytest.approx(expected.metrics["test_loss"], rel=1e-5)


@both_ways
@pytest.mark.parametrize("family", ["bart", "bert"])
def test_it_compiles_whole_and_across_graph_breaks(family, fuse_linear):
    model, stock, (batch,) = patch_loss(tiny(family), z_weight=0.1, fuse_linear=fuse_linear), tiny(family), batches(1)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="eager", fullgraph=family != "bart")  # BART draws for its layer drop
    outputs = compiled(**batch, use_cache=False)
    assert (outputs.logits is None) == fuse_linear
    assert_same_training(model, outputs.loss, stock, formula(stock, batch, 0.1), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(stock(**batch).loss, formula(stock, batch, 0))  # Its class shares the Python module.


def with_lora(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["query"], init_lora_weights=False))


@pytest.mark.parametrize("clone", [copy.deepcopy, through_pickle, with_lora])
def test_a_copy_and_a_peft_model_keep_the_loss(clone):
    model, stock, (batch,) = clone(patch_loss(tiny("bert"), z_weight=0.1)), clone(tiny("bert")), batches(1)
    assert_same_training(model, model(**batch).loss, stock, formula(stock, batch, 0.1), rtol=1e-4, atol=1e-5)


@both_ways
def test_a_second_loss_on_other_labels_stays_the_models_own(fuse_linear):
    torch.manual_seed(0)
    stock = transformers.BertForPreTraining(transformers.BertConfig(**TOKENS, **BERT, **STILL)).train()
    model = patch_loss(copy.deepcopy(stock), z_weight=0.1, fuse_linear=fuse_linear)
    batch = batches(1)[0] | {"next_sentence_label": torch.tensor([0, 1])}
    outputs = stock(**batch)
    z = outputs.prediction_logits[batch["labels"] != -100].logsumexp(-1).square().mean()
    assert_same_training(model, model(**batch).loss, stock, outputs.loss + 0.1 * z, rtol=1e-4, atol=1e-5)


class OwnCall(transformers.BertForMaskedLM):
    def forward(self, input_ids, labels, **_):
        return {"loss": self.call(F.cross_entropy, self.cls(self.bert(input_ids)[0]), labels)}


def fills_its_labels(entropy, logits, labels):
    labels[labels == -100] = 3  # so there are more targets than were counted before the call
    return entropy(logits.view(-1, VOCAB), labels.view(-1))


CALLS = {
    "shifted": lambda f, x, y: f(x[..., :-1, :].contiguous().view(-1, VOCAB), y[..., 1:].contiguous().view(-1)),
    "masked": lambda f, x, y: f(x[y >= 0], y[y >= 0], reduction="sum"),
    "weighted": lambda f, x, y: f(x.view(-1, VOCAB), y.view(-1), torch.arange(VOCAB) / 9, label_smoothing=0.1),
    "each": lambda f, x, y: f(x.view(-1, VOCAB), y.view(-1), reduction="none") @ torch.arange(16.0) / 99,
    "another ignored": lambda f, x, y: f(x.view(-1, VOCAB), y.clamp(min=0).view(-1), ignore_index=5),
    "filled": fills_its_labels,
}
MADE_LABELS = {
    "cat": lambda y: torch.cat([torch.full((2, 1), -100), y[:, 1:]], 1),
    "where": lambda y: torch.where(y == 3, -100, y),
}


@both_ways
@pytest.mark.parametrize("call", CALLS)
def test_the_arguments_of_the_models_own_call_hold(call, fuse_linear):
    stock = OwnCall(tiny("bert").config).train()
    stock.call = CALLS[call]
    model = patch_loss(copy.deepcopy(stock), fuse_linear=fuse_linear)
    losses = [each(**batches(1)[0])["loss"] for each in (model, stock)]
    assert_same_training(model, losses[0], stock, losses[1], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("made", MADE_LABELS)
def test_labels_that_the_model_has_joined_or_masked_get_the_options(made):
    stock, (batch,) = OwnCall(tiny("bert").config).train(), batches(1)
    model = patch_loss(copy.deepcopy(stock), label_smoothing=0.2)
    stock.call = lambda f, x, y: f(x.mT, MADE_LABELS[made](y), label_smoothing=0.2)
    model.call = lambda f, x, y: f(x.mT, MADE_LABELS[made](y))
    assert_same_training(model, model(**batch)["loss"], stock, stock(**batch)["loss"], rtol=1e-4, atol=1e-5)


def test_a_compiled_call_may_name_its_arguments():
    stock, (batch,) = OwnCall(tiny("bert").config).train(), batches(1)
    model = patch_loss(copy.deepcopy(stock), label_smoothing=0.2)
    stock.call = lambda f, x, y: f(x.mT, y, label_smoothing=0.2)
    model.call = lambda f, x, y: f(input=x.mT, target=y)
    torch.compiler.reset()
    loss = torch.compile(model, backend="eager")(**batch)["loss"]
    assert_same_training(model, loss, stock, stock(**batch)["loss"], rtol=1e-4, atol=1e-5)


class MakesTorchsModule(transformers.BertPreTrainedModel):
    def __init__(self, config):
        super().__init__(config)
        self.embed, self.lm_head = torch.nn.Embedding(VOCAB, 8), torch.nn.Linear(8, VOCAB)

    def get_input_embeddings(self):
        return self.embed

    def forward(self, input_ids, labels=None):
        logits = self.lm_head(self.embed(input_ids))
        if labels is None:
            return {"logits": logits}
        return {"loss": torch.nn.CrossEntropyLoss()(logits.view(-1, VOCAB), labels.view(-1))}


@both_ways
def test_a_loss_that_the_compiler_hides_is_still_smoothed(make, fuse_linear):
    stock = MakesTorchsModule(tiny("bert").config)
    model, args = copy.deepcopy(stock), {"label_smoothing_factor": 0.2}
    torch.compiler.reset()
    compiling = {"torch_compile": True, "torch_compile_backend": "eager"}
    with mock.patch.dict(os.environ):  # where TrainingArguments may leave its back end
        ours = trained(make(model=model, args=args | compiling, fuse_linear=fuse_linear))
    assert ("torch.compile hides" in ours.fused["loss"]) != fuse_linear
    assert_same_run(ours, trained(make(Trainer, stock, args)))


def test_only_compiling_touches_the_models_python_module(make):
    module = transformers.models.roberta.modeling_roberta
    trained(make(model=patch_loss(tiny("roberta"), z_weight=0.1), fuse_linear=True))
    assert module.CrossEntropyLoss is torch.nn.CrossEntropyLoss


def test_classes_in_the_second_dimension():
    stock, (batch,) = OwnCall(tiny("bert").config).train(), batches(1)
    stock.call = lambda f, x, y: f(x.mT, y) + 0.1 * x[y >= 0].logsumexp(-1).square().mean()
    model = patch_loss(copy.deepcopy(stock), z_weight=0.1)
    model.call = lambda f, x, y: f(x.mT, y)
    assert_same_training(model, model(**batch)["loss"], stock, stock(**batch)["loss"], rtol=1e-4, atol=1e-5)


def test_a_classifier_is_refused():
    with pytest.raises(TypeError, match="no output embeddings"):
        patch_loss(transformers.BertForSequenceClassification(tiny("bert").config))


def test_under_data_parallel_the_stock_loss_stays_unless_it_would_lose_an_option(make, monkeypatch):
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", 2)
    assert "DataParallel" in make(model=tiny("t5")).fused["loss"]
    with pytest.raises(ValueError, match=r"z_weight cannot be applied.*DataParallel"):
        make(model=tiny("t5"), z_weight=0.1)
