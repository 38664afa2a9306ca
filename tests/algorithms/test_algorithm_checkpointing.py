import pytest
from algorithm_support import TinyLM, batches, sgd
from torch import nn

from agron_kernels.algorithms import ActivationCheckpointing, AlgorithmContext, fit


class Switchable(TinyLM):
    def __init__(self, broken=None):
        super().__init__()
        self.broken, self.events = broken, []
        self.register_forward_hook(lambda *_: self.events.append("forward"))

    def switch(self, action):
        if action == self.broken:
            raise ValueError("no layers to wrap")
        self.events.append(action)

    def gradient_checkpointing_enable(self):
        self.switch("enable")

    def gradient_checkpointing_disable(self):
        self.switch("disable")


def train(model):
    fit(model, sgd(model), batches(1), [ActivationCheckpointing()], max_steps=1)
    return model


def test_it_is_on_for_the_run():
    assert train(Switchable()).events == ["enable", "forward", "disable"]


def test_it_finds_the_model_under_a_wrapper():
    model = Switchable()
    ActivationCheckpointing().on_train_begin(AlgorithmContext(nn.DataParallel(model)))
    assert model.events == ["enable"]


def test_a_model_that_has_it_on_keeps_it_on():
    (model := Switchable()).is_gradient_checkpointing = True
    assert train(model).events == ["forward"]


@pytest.mark.parametrize(("broken", "events"), [("enable", []), ("disable", ["enable", "forward"])])
def test_an_error_is_not_swallowed(broken, events):
    with pytest.raises(ValueError, match="no layers to wrap"):
        train(model := Switchable(broken))
    assert model.events == events


def test_a_model_without_the_methods_is_refused():
    with pytest.raises(TypeError, match=r"gradient_checkpointing_enable\(\), and TinyLM has none"):
        train(TinyLM())
