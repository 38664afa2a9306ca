"""`muon_groups` and Muon on Transformers' models and a convolutional network, and in training."""

import copy
import math
import re
from pydoc_data.topics import topics

import pytest
import torch
from conformance.muon_support import error, orthogonalised
from torch import nn

import agron_kernels as ak

transformers = pytest.importorskip("transformers")


def language_model(name, width=32, **options):
    sizes = {"vocab_size": 128, "hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 4}
    if name != "gpt2":
        sizes |= {"intermediate_size": 2 * width, "num_key_value_heads": 2, "head_dim": width // 4}
    if name in ("qwen3_moe", "gpt_oss"):
        sizes |= {"num_local_experts": 4, "num_experts_per_tok": 2}
    if name == "qwen3_moe":
        sizes |= {"num_experts": sizes.pop("num_local_experts"), "moe_intermediate_size": width}
    config = transformers.AutoConfig.for_model(name, **sizes, bos_token_id=0, eos_token_id=0, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def sorted_names(model):
    """The names in each kind of group, without the numbers of layers."""
    found = {"matrix": set(), "stack": set(), "adamw": set()}
    groups = ak.muon_groups(model)
    for group in groups:
        kind = "adamw" if not group["use_muon"] else "matrix" if group["flatten"] else "stack"
        found[kind] |= {re.sub(r".*\.\d+\.", "", name) for name, p in group["params"] if p.ndim > 1}
    members = [id(p) for group in groups for _, p in group["params"]]
    assert sorted(members) == sorted(id(p) for p in model.parameters() if p.requires_grad)
    return found


ATTENTION = {f"self_attn.{x}_proj.weight" for x in "qkvo"}
ENDS, EXPERTS = {"model.embed_tokens.weight", "lm_head.weight"}, {"mlp.experts.gate_up_proj", "mlp.experts.down_proj"}
EXPECTED = {
    "llama": (ATTENTION | {f"mlp.{x}_proj.weight" for x in ("gate", "up", "down")}, set(), ENDS),
    "gpt2": (
        {f"{x}.weight" for x in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")},
        set(),
        {"transformer.wte.weight", "transformer.wpe.weight"},
    ),
    "qwen3_moe": (ATTENTION | {"mlp.gate.weight"}, EXPERTS, ENDS),
    "gpt_oss": (ATTENTION | {"mlp.router.weight"}, EXPERTS, ENDS | {f"{name}_bias" for name in EXPERTS}),
}


def assert_steps_each_matrix(model):
    """A real gradient has a steep spectrum, so PyTorch's own error is the measure."""
    groups = ak.muon_groups(model)
    ak.Muon(groups, 1.0, 1.0, 0.0).step()  # which leaves only the direction
    for group in (group for group in groups if group["use_muon"]):
        for p in group["params"]:
            found, grads = (t.detach().flatten(1)[None] if group["flatten"] else t.detach() for t in (p, p.grad))
            for own, grad in zip(found, grads, strict=True):
                stock = nn.Parameter(torch.zeros_like(grad))
                stock.grad = grad.clone()
                torch.optim.Muon([stock], 1.0, 0.0, 0.0).step()
                assert error(own, truth := -orthogonalised(grad)) <= error(stock, truth) < 0.5


@pytest.mark.parametrize("name", EXPECTED)
def test_language_models(name):
    model, tokens = language_model(name), torch.randint(128, (8, 32))
    assert tuple(sorted_names(model).values()) == EXPECTED[name]
    model(tokens, labels=tokens).loss.backward()
    assert_steps_each_matrix(model)


def test_a_convolutional_network():
    layers = [nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.Flatten(2)]
    layers += [
        nn.Conv1d(16, 8, 5),
        nn.LayerNorm((8, 12)),
        nn.Flatten(),
        nn.Linear(96, 24),
        nn.Tanh(),
        nn.Linear(24, 10),
    ]
    model = nn.Sequential(*layers)
    model[3].to(memory_format=torch.channels_last)
    assert sorted_names(model) == {
        "matrix": {"0.weight", "3.weight", "5.weight", "8.weight"},
        "stack": set(),
        "adamw": {"6.weight", "6.bias", "10.weight"},
    }
    ak.cross_entropy(model(torch.randn(64, 3, 8, 8)), torch.randint(10, (64,))).backward()
    assert_steps_each_matrix(model)


def test_position_tables_and_tokens_that_are_bare_parameters():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    found = sorted_names(transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, image_size=32)))
    assert found["adamw"] == {"vit.embeddings.cls_token", "vit.embeddings.position_embeddings", "classifier.weight"}
    assert "vit.embeddings.patch_embeddings.projection.weight" in found["matrix"] and not found["stack"]


def test_pytorchs_own_layers():
    model = nn.ModuleDict({"attention": nn.MultiheadAttention(8, 2, add_bias_kv=True), "lstm": nn.LSTM(8, 4)})
    model["conv"] = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3))
    model["head"] = nn.utils.parametrizations.weight_norm(nn.Linear(4, 4))
    model.pos = nn.Parameter(torch.zeros(5, 8))
    assert sorted_names(model)["matrix"] == {
        *("attention.in_proj_weight", "attention.out_proj.weight", "lstm.weight_ih_l0", "lstm.weight_hh_l0"),
        "conv.parametrizations.weight.original1",
    }
    with pytest.raises(ValueError, match="forward pass"):
        ak.muon_groups(nn.LazyLinear(3))


def test_wrappers_change_nothing():
    model = language_model("llama")
    for wrapped in (torch.compile(model), nn.DataParallel(model)):
        assert sorted_names(wrapped) == sorted_names(model)
    holder = nn.ModuleDict({"inner": model, "later": nn.Linear(4, 4)})
    assert "inner.lm_head.weight" in sorted_names(holder)["adamw"]


def test_under_peft():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "embed_tokens", "lm_head"])
    found = sorted_names(peft.get_peft_model(language_model("llama"), config))
    assert found["matrix"] == {f"self_attn.q_proj.lora_{x}.default.weight" for x in "AB"} and len(found["adamw"]) == 4

    plain = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    found = sorted_names(peft.get_peft_model(plain, peft.LoraConfig(r=4, target_modules=["0", "1"])))
    assert [name for name, _ in ak.muon_groups(plain)[0]["params"]] == [f"0.lora_{x}.default.weight" for x in "AB"]


SETTINGS = {"lr": 3e-3, "weight_decay": 0.1}


class PerMatrix:
    """`torch.optim.Muon` on a view of each matrix, and `torch.optim.AdamW` on the rest."""

    def __init__(self, model):
        self.model, rest = model, [p for name, p in model.named_parameters() if p.ndim < 2 or name in ENDS]
        self.hidden = [p for p in model.parameters() if all(p is not other for other in rest)]
        self.views = [nn.Parameter(matrix) for p in self.hidden for matrix in p.detach().view(-1, *p.shape[-2:])]
        self.optimizers = [
            torch.optim.Muon(self.views, **SETTINGS, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(rest, **SETTINGS, betas=(0.9, 0.95)),
        ]
        self.param_groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def step(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        grads = (matrix for p in self.hidden for matrix in p.grad.view(-1, *p.shape[-2:]))
        for view, grad in zip(self.views, grads, strict=True):
            view.grad = grad
        for optimizer in self.optimizers:
            optimizer.step()


def final_loss(model, optimizer, batches, sample):
    for step, tokens in enumerate(batches):
        for group in optimizer.param_groups:
            group["lr"] = SETTINGS["lr"] * (1 - step / len(batches))
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    with torch.no_grad():
        return model(sample, labels=sample).loss.item()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "qwen3_moe"])
def test_training_on_real_text_ends_where_pytorchs_muon_does(name):
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")))
    batches, sample = (
        text[torch.randint(len(text) - 64, (*size, 1)) + torch.arange(64)] for size in [(200, 8), (256,)]
    )
    start = language_model(name, width=128)
    stock = final_loss(model := copy.deepcopy(start), PerMatrix(model), batches, sample)
    assert stock < 0.5 * math.log(128)  # half of the first loss
    for state_dtype in ("float32", "int8"):
        options = {"adjust_lr_fn": "match_rms_adamw", "max_norm": 1.0, "state_dtype": state_dtype}
        optimizer = ak.Muon(ak.muon_groups(model := copy.deepcopy(start)), **SETTINGS, **options)
        ours = final_loss(model, optimizer, batches, sample)
        print(f"{name}, {state_dtype} state: {ours:.4f}, and {stock:.4f} under torch.optim.Muon")
        assert ours == pytest.approx(stock, rel=0.005)
