"""Each op without a host sync, on mixed devices, on a side stream and in a CUDA graph."""

import pytest
import torch
from devices import HAS_GPU
from torch import nn

import agron_kernels as ak


class Scene:
    """A few tensors that stay where they are, as a graph needs, and whose values `load` replaces."""

    def __init__(self, devices, backend):
        self.backend = backend
        shapes = [(33, 16), (9, 16), (4160,)]
        self.model = nn.ParameterList(torch.zeros(s, device=d) for s, d in zip(shapes, devices, strict=True))
        self.params = list(self.model)
        self.grads = [torch.zeros_like(p) for p in self.params]
        self.target = torch.arange(9, device=devices[0])
        self.inputs = [*self.params, *self.grads]
        self.load(self.draw(0))

    def draw(self, seed):
        generator = torch.Generator().manual_seed(seed)
        return [torch.randn(t.shape, generator=generator).to(t.device) for t in self.inputs]

    @torch.no_grad()
    def load(self, values):
        for tensor, value in zip(self.inputs, values, strict=True):
            tensor.copy_(value)
        self.attach()

    def attach(self):
        for p, grad in zip(self.params, self.grads, strict=True):
            p.grad = grad


# Each of these sets an op up on a scene, and returns the function that runs it and gives its results.


def losses(scene):
    def run():
        weight, hidden = (p.detach().requires_grad_() for p in scene.params[:2])
        loss = ak.z_loss(weight, 0.1, backend=scene.backend)
        loss = loss + ak.cross_entropy(hidden, scene.target, z_weight=0.1, label_smoothing=0.1, backend=scene.backend)
        loss = loss + ak.linear_cross_entropy(hidden, weight, scene.target, chunk_size=4, backend=scene.backend)
        return [loss.detach(), *torch.autograd.grad(loss, [weight, hidden])]

    return run


def post_training(scene):
    def run():
        weight, hidden = (p.detach().requires_grad_() for p in scene.params[:2])
        (teacher_weight, teacher), options = scene.grads[:2], {"backend": scene.backend}
        parts = [
            *ak.token_stats(hidden, scene.target, temperature=0.7, **options)[:3],
            *ak.linear_token_stats(hidden, weight, scene.target, chunk_size=4, **options)[:2],
            *(ak.distillation_loss(hidden, teacher, beta=beta, **options) for beta in (0.0, 0.5)),
            ak.linear_distillation_loss(hidden, weight, teacher, teacher_weight, chunk_size=4, **options),
            ak.cross_entropy(hidden, teacher.softmax(1), **options),
        ]
        loss = sum(part.mean() for part in parts)
        return [loss.detach(), *torch.autograd.grad(loss, [weight, hidden])]

    return run


def clip(scene, **options):
    return lambda: [ak.clip_grad_norm_(scene.params, 1.0, backend=scene.backend, **options), *scene.grads]


def ema(scene):
    average = ak.EMA(scene.model, 0.9, warmup="ratio", backend=scene.backend)

    def run():
        average.update()
        return list(average.shadow.values())

    return run


def accumulate(scene):
    window = ak.GradAccumulator(scene.params, 2, backend=scene.backend)

    def run():
        for weight in (1.0, 3.0):
            scene.attach()
            window.add(weight)
        window.flush()
        return [p.grad for p in scene.params]

    return run


def adamw(scene, kind=ak.AdamW, **options):
    average = ak.EMA(scene.model, 0.9, backend=scene.backend)
    optimizer = kind(scene.params, 0.1, max_norm=1.0, ema=average, backend=scene.backend, **options)

    def run():
        optimizer.step()
        return [optimizer.grad_norm, *scene.params, *average.shadow.values()]

    return run


def noisy_clip(scene):
    return clip(scene, noise_std=1.0)


def noisy_adamw(scene):
    return adamw(scene, noise_std=1.0, betas=(0.0, 0.0))  # no memory, so that a step shows only its own noise


def sgd(scene):
    return adamw(scene, ak.SGD, momentum=0.9)


def lamb(scene):
    return adamw(scene, ak.LAMB)


def guarded(scene):
    return adamw(scene, skip=ak.SpikeSkip(), clip=ak.AdaGC(warmup_steps=1))


def lion_in_8_bits(scene):
    return adamw(scene, ak.Lion, state_dtype="int8")


def muon(scene):
    return adamw(scene, ak.Muon)


LOSSES, LIST_OPS = [losses, post_training], [clip, ema, accumulate, adamw]
OTHER_STEPS = [sgd, lamb, guarded]
ROUNDING_STEPS = [lion_in_8_bits, muon]  # These may round another way on another device.
NOISY_OPS = [noisy_clip, noisy_adamw]


def prepared(op, devices, backend):
    """A scene and its op after one run, which compiles the kernels and uploads their tables."""
    scene = Scene(devices, backend)
    run = op(scene)
    run()
    scene.attach()
    return scene, run


def copies(results):
    return [t.detach().to("cpu", copy=True) for t in results]


def assert_follows_reference(op, results_for):
    """`results_for(seed)` must give what the reference does on the CPU, over two more runs."""
    scene, run = prepared(op, ["cpu"] * 3, "reference")
    for seed in (1, 2):
        scene.load(scene.draw(seed))
        torch.testing.assert_close(copies(results_for(seed)), copies(run()), rtol=1e-4, atol=1e-5)


def test_the_kernels_are_chosen_and_the_sync_check_bites(rig):
    x = torch.ones(3, device=rig.device)
    assert (rig.backend or ak.backend_for(x)) == "triton"
    if rig.device == "cuda":
        with pytest.raises(RuntimeError, match="synchroniz"), rig.no_host_sync():
            x.sum().item()


@pytest.mark.gpu
@pytest.mark.deselect_if(not HAS_GPU, reason="needs a GPU or the pretend device")
def test_the_device_refuses_cpu_operands():
    """The other tests rely on this to find a tensor that was made on the wrong device."""
    x, on_cpu = torch.ones(3, device="cuda"), torch.ones(3)
    assert (x[1:] * on_cpu[0]).is_cuda and not x.cpu().is_cuda
    with pytest.raises(RuntimeError, match="same device"):
        x + on_cpu
    with pytest.raises(RuntimeError, match="generator"):
        x.normal_(generator=torch.Generator())


@pytest.mark.parametrize("op", [*LOSSES, *LIST_OPS, *OTHER_STEPS, *ROUNDING_STEPS, *NOISY_OPS])
def test_no_host_sync(rig, op):
    scene, run = prepared(op, [rig.device] * 3, rig.backend)
    scene.grads = [grad.clone() for grad in scene.grads]  # at new addresses, as after zero_grad and backward
    scene.attach()
    with rig.no_host_sync():
        results = run()
    assert all(t.isfinite().all() for t in results)


@pytest.mark.parametrize("op", LIST_OPS)
def test_a_list_on_mixed_devices(rig, op):
    last = f"cuda:{max(0, torch.cuda.device_count() - 1)}" if HAS_GPU else "cpu"  # of two cards, the other one
    scene, run = prepared(op, [rig.device, "cpu", last], None)

    def results_for(seed):
        scene.load(scene.draw(seed))
        return run()

    assert_follows_reference(op, results_for)


@pytest.mark.needs_card("streams")
@pytest.mark.parametrize("op", [*LOSSES, *LIST_OPS, *OTHER_STEPS])
def test_a_side_stream(rig, op):
    scene, run = prepared(op, [rig.device] * 3, rig.backend)

    def results_for(seed):
        values = scene.draw(seed)
        with rig.side_stream():
            rig.stall()
            scene.load(values)
            return run()

    assert_follows_reference(op, results_for)


@pytest.mark.needs_card("graphs")
@pytest.mark.parametrize("op", [*LOSSES, *LIST_OPS, *OTHER_STEPS])
def test_a_graph_replays_on_new_values(rig, op):
    with rig.side_stream():  # where CUDA wants the warm-up of a graph
        scene, run = prepared(op, [rig.device] * 3, rig.backend)
    replay = rig.capture(run)

    def results_for(seed):
        scene.load(scene.draw(seed))
        return replay()

    assert_follows_reference(op, results_for)


@pytest.mark.needs_card("graphs")
@pytest.mark.parametrize("op", NOISY_OPS)
def test_every_replay_has_fresh_noise(rig, op):
    with rig.side_stream():
        scene, run = prepared(op, [rig.device] * 3, rig.backend)
    replay, noises = rig.capture(run), []
    for _ in range(3):
        scene.load([torch.zeros_like(t) for t in scene.inputs])
        noises.append(copies(replay())[3])  # the longest tensor, which now holds nothing but the noise's effect
    correlations = torch.corrcoef(torch.stack(noises)) - torch.eye(3)
    assert correlations.abs().max() < 0.15  # seven standard deviations
