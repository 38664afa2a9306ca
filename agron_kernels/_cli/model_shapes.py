"""Finds the shapes of a Transformers model from its config. No weight is fetched or allocated."""

from __future__ import annotations

import importlib.util
import json
import os
import re
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import reading
from .cases.work import Shape
from .reading import InputError

# Even without memory, each part of a model takes time to build. The usual counts are refused at once, by the last word
# of their key. Whatever else makes a config too large runs into the limit on time.
_MOST = {"layer": 2000, "block": 2000, "depth": 2000, "stage": 2000, "expert": 100_000, "label": 100_000}
_COUNT = re.compile(rf"(?:^|_)({'|'.join(_MOST)})s?$")
_MOST_SECONDS = 10.0  # of the processor's time, so that a busy machine refuses nothing more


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
    for key, count in _numbers(config):
        if (match := _COUNT.search(key)) and count > (most := _MOST[match[1]]):
            raise InputError(f'{path} asks for {count} {match[1]}s in "{key}", and the limit is {most}')
    try:
        model = _without_weights(config)
        classes, features = model.get_output_embeddings().weight.shape
    except _TooSlow:
        raise InputError(
            f"{path} describes too large a model: the limit for building it is {_MOST_SECONDS} s"
        ) from None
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


def _numbers(config: dict[str, Any]) -> Iterator[tuple[str, float]]:
    """Each number at any depth, with the key that it or its list stands under."""
    waiting = list(config.items())
    while waiting:
        key, value = waiting.pop()
        if isinstance(value, dict):
            waiting += value.items()
        elif isinstance(value, list):
            waiting += [(key, item) for item in value]
        elif isinstance(value, int | float):
            yield key, value


class _TooSlow(BaseException):
    """It is no `Exception`, which the code that it interrupts might catch."""


def _in_time(build: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `build`, and interrupt it after `_MOST_SECONDS`."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        return build(*args, **kwargs)

    def interrupt(*_: Any) -> None:
        raise _TooSlow

    handler = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        # The timer repeats, since Python drops an exception that is raised in a finalizer or a `gc` callback.
        signal.setitimer(signal.ITIMER_VIRTUAL, _MOST_SECONDS, 0.05)
        return build(*args, **kwargs)
    finally:
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        finally:
            signal.signal(signal.SIGVTALRM, handler)


def _without_weights(settings: dict[str, Any]) -> Any:
    """Build the model on the meta device. Code that comes with a model is never run."""
    import transformers as hf

    if settings["model_type"] not in hf.CONFIG_MAPPING:
        raise ValueError(f"Transformers {hf.__version__} has no model type {settings['model_type']!r}")
    hf.CONFIG_MAPPING[settings["model_type"]]  # imports it
    verbosity = hf.logging.get_verbosity()
    hf.logging.set_verbosity_error()  # its advice on tokens and generation has no bearing on shapes
    try:
        with tempfile.TemporaryDirectory() as folder:  # Transformers itself refuses a byte-order mark
            Path(folder, "config.json").write_text(json.dumps(settings), encoding="utf-8")
            config = _in_time(hf.AutoConfig.from_pretrained, folder, trust_remote_code=False)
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
                mapping[type(config)]  # imports the model's code, whose time is not the config's fault
                with torch.device("meta"):
                    return _in_time(auto.from_config, config, trust_remote_code=False, attn_implementation="eager")
    finally:
        hf.logging.set_verbosity(verbosity)
    raise ValueError(f"model type {config.model_type!r} has no output layer over a vocabulary")


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:300] or type(error).__name__
