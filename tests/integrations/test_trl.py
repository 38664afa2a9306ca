"""TRL's real trainers with and without the patch."""

import pytest
import torch
import torch.nn.functional as F
from algorithms.algorithm_support import VOCAB, flat
from conformance.loss_support import assert_near
from test_fused_trainer_step import ADAMW, HeadProducts, muon_by_hand
from transformers_support import config, tiny, transformers, with_lora

from agron_kernels._core import checks
from agron_kernels.integrations.transformers import FusedTrainer, patch_loss

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
fused = pytest.importorskip("agron_kernels.integrations.trl")

WORDS = ["<pad>", "<s>", "</s>", "user", "assistant", *"abcdefghijklmn"]
TEXTS = ["a b c d", "e f", "g h i j k l", "m n a", "b d f h", "c e"]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}{% generation %}{{ m.content }} </s> "
    "{% endgeneration %}{% else %}{{ m.content }} {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)


@pytest.fixture(autouse=True)
def _unpatched():
    yield
    fused.unpatch()


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE, **names)


def another(family="llama"):
    model = tiny(family)
    for p in model.parameters():
        p.data += 0.1 * torch.randn_like(p)
    return model


def trainer_of(name, directory, rows, model, settings=(), cls=None, **options):
    common = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "optim": "sgd"}
    common |= {"learning_rate": 0.1, "logging_steps": 1, "save_strategy": "no", "use_cpu": True, "bf16": False}
    common |= {"disable_tqdm": True, "activation_checkpointing": False, "dataloader_pin_memory": False}
    args = getattr(trl, f"{name}Config")(str(directory), **common | dict(settings))
    data = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tokenizer()}
    return (cls or getattr(trl, f"{name}Trainer"))(model=model, args=args, **data, **options)


def reward(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


PAIRS = list(zip(TEXTS, TEXTS[::-1], strict=True))
PLAIN, PROMPTS = [{"text": text + " "} for text in TEXTS], [{"prompt": text} for text in TEXTS]
CHATS = [{"messages": [{"role": "user", "content": a}, {"role": "assistant", "content": b}]} for a, b in PAIRS]
CHOICES = [{"prompt": a, "chosen": f" {b} ", "rejected": f" {a} n "} for a, b in PAIRS]
VERDICTS = [{"prompt": a, "completion": f" {b} ", "label": i % 2 == 0} for i, (a, b) in enumerate(PAIRS)]
SAMPLING = {"max_completion_length": 5, "temperature": 0.7}
GROUPS = SAMPLING | {"num_generations": 2}
RUNS = {
    "sft": lambda d: trainer_of("SFT", d, PLAIN, tiny("gemma2")),
    "sft, packed": lambda d: trainer_of("SFT", d, PLAIN, tiny("granite"), {"packing": True, "max_length": 8}),
    "sft, assistant only": lambda d: trainer_of("SFT", d, CHATS, tiny("phi"), {"assistant_only_loss": True}),
    "sft, lora": lambda d: trainer_of("SFT", d, PLAIN, with_lora(tiny(), "q_proj", "up_proj")),
    "sft, dft": lambda d: trainer_of("SFT", d, PLAIN, tiny(), {"loss_type": "dft"}),
    "dpo": lambda d: trainer_of("DPO", d, CHOICES, tiny(), ref_model=another()),
    "wpo": lambda d: trainer_of(
        "DPO", d, CHOICES, tiny("gemma2"), {"use_weighting": True}, ref_model=another("gemma2")
    ),
    "kto": lambda d: trainer_of("KTO", d, VERDICTS, tiny(), ref_model=another()),
    "grpo": lambda d: trainer_of("GRPO", d, PROMPTS, tiny(), GROUPS | {"entropy_coef": 0.1}, reward_funcs=reward),
    "rloo": lambda d: trainer_of("RLOO", d, PROMPTS, tiny(), GROUPS | {"beta": 0.0}, reward_funcs=reward),
    **{
        f"distillation, beta {beta}": lambda d, beta=beta: trainer_of(
            "Distillation", d, PROMPTS, tiny(), SAMPLING | {"beta": beta}, teacher_model=another("phi")
        )
        for beta in (0.0, 0.5)
    },
}


def outcome(trainer):
    """How far the weights have moved, and the logs without their times."""
    before = flat(trainer.model.parameters())
    trainer.train()
    logs = [
        {k: v for k, v in log.items() if "time" not in k and "per_sec" not in k} for log in trainer.state.log_history
    ]
    return flat(trainer.model.parameters()) - before, logs[:-1]


def assert_same_outcome(ours, stock):
    assert stock[0].abs().max() > 1e-4
    assert_near(ours[0], stock[0].double(), 1e-3)
    assert len(ours[1]) == len(stock[1]) > 1
    for found, expected in zip(ours[1], stock[1], strict=True):
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=2e-4, abs=1e-5, nan_ok=True)


def forbid_trls_heads(monkeypatch):
    from trl.kernels import chunked_divergence, chunked_logprob

    for head in (chunked_logprob.ChunkedLogProbFunction, chunked_divergence.ChunkedDivergenceFunction):
        monkeypatch.setattr(head, "apply", lambda *_: pytest.fail("TRL's own head ran"))


@pytest.mark.parametrize("name", RUNS)
def test_it_follows_stock_trl(name, tmp_path, monkeypatch):
    stock = outcome(RUNS[name](tmp_path))
    trainer = RUNS[name](tmp_path)
    fused.patch()
    forbid_trls_heads(monkeypatch)
    assert_same_outcome(outcome(trainer), stock)


@pytest.mark.parametrize(("name", "count"), [("sft", 3), ("sft, lora", 2), ("sft, dft", 3)])
def test_the_number_of_matrix_products_of_sft(name, count, tmp_path):
    fused.patch()
    trainer = RUNS[name](tmp_path)
    batch = trainer.data_collator([trainer.train_dataset[i] for i in (0, 1)])
    with HeadProducts() as products:
        trainer.compute_loss(trainer.model.train(), batch).backward()
    assert products.multiplications == count * (batch["labels"][:, 1:] != -100).sum() * 16 * VOCAB


class FusedSFT(FusedTrainer, trl.SFTTrainer):
    pass


class FusedDPO(FusedTrainer, trl.DPOTrainer):
    pass


def formula(outputs, labels, num_items_in_batch):
    logits, target = outputs.logits[:, :-1].double().flatten(0, 1), labels[:, 1:].flatten()
    z_term = 0.1 * logits.logsumexp(-1)[target != -100].square().sum()
    return (F.cross_entropy(logits, target, label_smoothing=0.2, reduction="sum") + z_term) / num_items_in_batch


@pytest.mark.parametrize("way", ["trl.patch", "patch_loss", "FusedTrainer"])
def test_recompute_reaches_the_head(way, tmp_path):
    fused.patch(recompute=way == "trl.patch")
    model = patch_loss(tiny(), fuse_linear=True, recompute=True) if way == "patch_loss" else tiny()
    options = {"cls": FusedSFT, "recompute": True} if way == "FusedTrainer" else {}
    trainer = trainer_of("SFT", tmp_path, PLAIN, model, **options)
    batch, trainer.current_gradient_accumulation_steps = trainer.data_collator([trainer.train_dataset[0]]), 1
    with HeadProducts() as products:
        trainer.training_step(model, dict(batch))
    assert products.multiplications == 4 * (batch["labels"][:, 1:] != -100).sum() * 16 * VOCAB


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("way", ["patch_loss", "FusedTrainer", "FusedTrainer alone"])
def test_sft_applies_the_z_term_and_the_smoothing(way, tmp_path, monkeypatch):
    stock = outcome(trainer_of("SFT", tmp_path, PLAIN, tiny(), compute_loss_func=formula))
    if way != "FusedTrainer alone":
        fused.patch()
    if way == "patch_loss":
        trainer = trainer_of("SFT", tmp_path, PLAIN, patch_loss(tiny(), z_weight=0.1, label_smoothing=0.2))
    else:
        options = {"z_weight": 0.1, "fused_optimizer": True, "fuse_linear": True, "ema_decay": 0.5}
        trainer = trainer_of("SFT", tmp_path, PLAIN, tiny(), {"label_smoothing_factor": 0.2}, FusedSFT, **options)
    monkeypatch.setattr(checks, "warn_once", pytest.fail)
    assert_same_outcome(ours := outcome(trainer), stock)
    assert way == "patch_loss" or 0.5 < ours[1][0]["z_loss"] < ours[1][0]["loss"]
    assert way == "patch_loss" or set(trainer.fused.values()) == {"fused"}
    assert hasattr(trl.SFTTrainer.compute_loss, "__wrapped__") == (way != "FusedTrainer alone")


@pytest.mark.parametrize("name", ["sft, dft", "dpo"])
def test_a_loss_that_cannot_take_the_z_term_is_refused(name, tmp_path):
    fused.patch()
    patch_loss((trainer := RUNS[name](tmp_path)).model, z_weight=0.1)
    before = flat(trainer.model.parameters())
    with pytest.raises(RuntimeError, match="only SFT's default takes them"):
        trainer.train()
    assert flat(trainer.model.parameters()).equal(before)


def test_sft_of_a_batch_without_targets(tmp_path):
    fused.patch()
    trainer = trainer_of("SFT", tmp_path, PLAIN, patch_loss(tiny(), z_weight=0.1))
    ids = torch.ones(1, 3, dtype=torch.long)
    loss = trainer.compute_loss(trainer.model, {"input_ids": ids, "attention_mask": ids, "labels": ids * -100})
    loss.backward()
    assert loss == 0 and not trainer.model.lm_head.weight.grad.any()


def test_tokens_that_sft_weights_after_all_are_refused(tmp_path):
    def weighted(_, __, outputs):
        outputs.log_probs = outputs.log_probs * torch.rand_like(outputs.log_probs)

    fused.patch()
    (trainer := RUNS["sft"](tmp_path)).model.register_forward_hook(weighted)
    with pytest.raises(RuntimeError, match="weights its tokens"):
        trainer.train()


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_every_output_of_the_head(softcap, backend):
    fused.patch(backend=backend)
    layer, target = [torch.randn(9, 8), torch.randn(21, 8), torch.randn(21)], torch.randint(21, (9,))
    found = trl.trainer.utils._ChunkedLogProbFunction.apply(*layer, target, 0.7, 8, softcap, 0.5)
    logits = 0.5 * F.linear(*(t.double() for t in layer))
    logits = (softcap * (logits / softcap).tanh() if softcap else logits) / 0.7
    p = logits.softmax(-1)
    truth = p[range(9), target].log(), -(p * p.log()).sum(1), p.square().sum(1).log(), logits.mean(1)
    for values, expected in zip(found[:4], truth, strict=True):
        assert_near(values, expected, 1e-5)
    assert found[4].equal(logits.argmax(1) == target) and found[5] is None


def test_unpatch_restores_and_a_changed_release_is_refused(monkeypatch):
    from trl.trainer import distillation_trainer, utils

    def everything():
        return [dict(vars(owner)) for owner in (utils, distillation_trainer, *trl.SFTTrainer.__mro__[:2])]

    before = everything()
    fused.patch()
    fused.patch()
    assert everything() != before
    fused.unpatch()
    assert everything() == before
    monkeypatch.setattr(distillation_trainer.ChunkedDivergenceFunction, "forward", lambda ctx, logits: None)
    with pytest.raises(RuntimeError, match=r"cannot be patched: ChunkedDivergenceFunction takes \(logits\)"):
        fused.patch()
    assert everything() == before


def test_fused_trainer_gives_dpo_the_head(tmp_path, monkeypatch):
    stock, trainer = (
        outcome(RUNS["dpo"](tmp_path)),
        trainer_of("DPO", tmp_path, CHOICES, tiny(), (), FusedDPO, ref_model=another()),
    )
    forbid_trls_heads(monkeypatch)
    assert_same_outcome(outcome(trainer), stock)
    assert (trainer.fused["loss"], trainer.fused["head"]) == ("DPOTrainer has a loss of its own", "fused")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["SFT", "Reward"])
def test_a_trainer_that_stays_on_trls_code_says_so_once(name, tmp_path):
    fused.patch()
    if name == "SFT":
        trainer, reason = trainer_of(name, tmp_path, PLAIN, tiny(), {"label_smoothing_factor": 0.1}), "label_smoothing"
    else:
        scorer = transformers.AutoModelForSequenceClassification.from_config(config(num_labels=1))
        trainer, reason = trainer_of(name, tmp_path, CHOICES, scorer), "RewardTrainer does not compute its loss with"
    with pytest.warns(UserWarning) as caught:
        trainer.train()
    (message,) = [str(warning.message) for warning in caught if "trl.patch()" in str(warning.message)]
    assert f"leaves {name}Trainer on TRL's own code: {reason}" in message


def test_muon_under_sft(tmp_path):
    settings, model = ADAMW | {"lr_scheduler_type": "constant"}, tiny()
    stock = trainer_of("SFT", tmp_path, PLAIN, model, settings, optimizers=(muon_by_hand(model, ADAMW), None))
    ours = trainer_of("SFT", tmp_path, PLAIN, tiny(), settings, FusedSFT, fused_optimizer="muon")
    (found, _), (expected, _) = outcome(ours), outcome(stock)
    assert (found - expected).norm() < 0.02 * expected.norm()  # Muon's iteration works in 16 bits
