"""Finds the shapes of a Transformers model from its config. No weight is fetched or allocated."""

from __future__ import annotations

import importlib.util
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import reading
from .cases.work import Shape
from .reading import InputError

_MOST_LAYERS = 2000  # even without memory, each layer takes milliseconds to build


class ModelShapes(NamedTuple):
    name: str
    parameters: list[Shape]  # a tied weight counts once
    classes: int
    features: int


def find(name: str) -> ModelShapes:
    """`name` is a folder that holds a config.json, that file itself, or a model on the Hugging Face Hub."""
    if importlib.util.find_spec("transformers") is None:
        raise InputError("--model needs Transformers: pip install transformers")
    path = _config_path(name)
    config = reading.json_object(path)
    if not isinstance(config.get("model_type"), str):
        raise InputError(f'{path} has no "model_type", so it is not the config of a Transformers model')
    if (layers := max(_layer_counts(config), default=0)) > _MOST_LAYERS:
        raise InputError(f"{path} asks for {layers} layers, and at most {_MOST_LAYERS} fit")
    try:
        model = _without_weights(config)
        classes, features = model.get_output_embeddings().weight.shape
    except Exception as error:  # each architecture fails in its own way on a bad value
        raise InputError(f"{path} does not describe a language model that can be built: {_one_line(error)}") from error
    if not classes or not features:
        raise InputError(f"{path} describes an empty output layer, of {classes} classes and {features} features")
    return ModelShapes(name, [tuple(p.shape) for p in model.parameters()], classes, features)


def _config_path(name: str) -> Path:
    if os.path.isdir(name):
        return Path(name, "config.json")
    if os.path.exists(name) or os.path.isabs(name) or name.startswith(".") or name.endswith(".json"):
        return Path(name)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # a bad name, no such model, a gated one or no network
        raise InputError(f"{name} is no folder, and the Hub gives no config for it: {_one_line(error)}") from error


def _layer_counts(config: dict[str, Any]) -> Iterator[int]:
    for key, value in config.items():
        if isinstance(value, dict):
            yield from _layer_counts(value)
        elif isinstance(value, int) and key.endswith(("_layer", "_layers")):
            yield value


def _without_weights(settings: dict[str, Any]) -> Any:
    """Build the model on the meta device. Code that comes with a model is never run."""
    import transformers as hf

    if settings["model_type"] not in hf.CONFIG_MAPPING:
        raise ValueError(f"Transformers {hf.__version__} has no model type {settings['model_type']!r}")
    verbosity = hf.logging.get_verbosity()
    hf.logging.set_verbosity_error()  # its advice on tokens and generation has no bearing on shapes
    try:
        with tempfile.TemporaryDirectory() as folder:  # Transformers itself refuses a byte-order mark
            Path(folder, "config.json").write_text(json.dumps(settings), encoding="utf-8")
            config = hf.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        # Many encoder-decoders have a causal form too, which is only their decoder.
        kinds: list[tuple[Any, Any]] = [
            (hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, hf.AutoModelForImageTextToText),
            (hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, hf.AutoModelForSeq2SeqLM),
            (hf.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING, hf.AutoModelForSpeechSeq2Seq),
            (hf.MODEL_FOR_CAUSAL_LM_MAPPING, hf.AutoModelForCausalLM),
            (hf.MODEL_FOR_MASKED_LM_MAPPING, hf.AutoModelForMaskedLM),
        ]
        for mapping, auto in kinds:
            if type(config) in mapping:
                with torch.device("meta"):
                    return auto.from_config(config, trust_remote_code=False, attn_implementation="eager")
    finally:
        hf.logging.set_verbosity(verbosity)
    raise ValueError(f"model type {config.model_type!r} has no output layer over a vocabulary")


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
