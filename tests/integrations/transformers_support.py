"""Tiny Transformers models, data with uneven numbers of targets, and quiet training arguments."""

import os

import pytest
import torch
from algorithms.algorithm_support import VOCAB, batches

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that a test makes
transformers = pytest.importorskip("transformers")

_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOKENS = {"vocab_size": VOCAB, "bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
_FAMILIES = {
    "llama": _SIZES,
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gemma2": _SIZES | {"num_key_value_heads": 2, "head_dim": 8, "final_logit_softcapping": 1.5},
    "cohere": _SIZES | {"logit_scale": 0.3},
    "granite": _SIZES | {"logits_scaling": 3.0},
    "phi": _SIZES,  # its head has a bias
    "mixtral": _SIZES | {"num_key_value_heads": 2, "num_local_experts": 2, "output_router_logits": True},
}


def config(family="llama", **changes):
    return transformers.AutoConfig.for_model(family, initializer_range=0.3, **_TOKENS, **_FAMILIES[family] | changes)


def tiny(family="llama"):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config(family)).train()
    if model.get_output_embeddings().bias is not None:
        torch.nn.init.normal_(model.get_output_embeddings().bias)
    return model


def with_lora(model, *targets):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    lora = peft.LoraConfig(r=2, target_modules=list(targets), init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, lora)


def samples(count=12):
    return [{key: rows[i] for key, rows in batch.items()} for batch in batches(count // 2) for i in range(2)]


def arguments(directory, **changes):
    defaults = {
        "max_steps": 3,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "train_sampling_strategy": "sequential",
        "optim": "sgd",  # unlike Adam, it shows a gradient of the wrong size
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return transformers.TrainingArguments(str(directory), **defaults | changes)
