"""The grid layers against `nn.Linear`. Each launch makes many checks, and a rank's failed assertion fails the test."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from shardwise import InputError, Linear2D, Linear2p5D, Linear3D
from shardwise.launcher.launch import LaunchConfig, launch


def close(found, expected, tolerance=1e-5):
    found = found.full_tensor() if isinstance(found, DTensor) else found
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def trains_like_the_whole_model(device, layers, shape, *, bias=True):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Linear(shape[-1], 72, bias), nn.GELU(), nn.Linear(72, 36, bias)).to(device)
    split = nn.Sequential(layers[0](whole[0]), nn.GELU(), layers[1](whole[2]))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9) for model in (whole, split)]
    for _ in range(2):
        inputs, twin = (each.requires_grad_() for each in torch.randn(shape).to(device).repeat(2, *[1] * len(shape)))
        expected, found = whole(inputs), split(twin)
        close(found, expected)
        expected.square().mean().backward()
        found.square().mean().backward()
        close(twin.grad, inputs.grad)
        for ours, theirs in zip(split.parameters(), whole.parameters(), strict=True):
            assert ours.grad.placements == ours.placements
            close(ours.grad, theirs.grad, 1e-6)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert split.state_dict().keys() == whole.state_dict().keys()
    for name, weight in split.state_dict().items():
        close(weight, whole.state_dict()[name])
    return whole[0].weight.numel() // split[0].weight.to_local().numel(), found.numel() // found.to_local().numel()


def on_a_square(rank, side):
    mesh = init_device_mesh(rank.device.type, (side, side))
    layers = [lambda linear: Linear2D(linear, mesh)] * 2
    assert trains_like_the_whole_model(rank.device, layers, (6, 5, 18)) == (side**2, side**2)
    trains_like_the_whole_model(rank.device, layers, (6, 18), bias=False)

    torch.manual_seed(rank.index)  # ranks that were not seeded alike still make one layer
    linear = nn.Linear(12, 12).to(rank.device)
    before = copy.deepcopy(linear)
    layer = Linear2D(linear, mesh)
    assert torch.equal(linear.bias, before.bias)
    torch.manual_seed(0)
    first, inputs = nn.Linear(12, 12).to(rank.device), torch.randn(6, 12).to(rank.device)
    close(copy.deepcopy(layer)(inputs), first(inputs))

    layer.weight.requires_grad_(False)
    with torch.autocast(rank.device.type, torch.bfloat16):
        output = layer(inputs)
        close(output, first(inputs), 0.03)
    output.sum().backward()
    assert layer.weight.grad is None
    close(layer.bias.grad, torch.full_like(first.bias, 6))

    with pytest.raises(InputError, match=f"divides the batch by {side}, and it is 5"):
        layer(inputs[:5])
    with pytest.raises(InputError, match=r"shape \(6, 6\)"):
        layer(inputs[:, :6])
    with pytest.raises(InputError, match=f"divides in_features by {side}, and it is 7"):
        Linear2D(nn.Linear(7, 12), mesh)
    with pytest.raises(InputError, match=r"needs a mesh of shape \(q, q, q\)"):
        Linear3D(linear, mesh)


def on_a_cube(rank):
    mesh = init_device_mesh(rank.device.type, (2, 2, 2))
    deep = [lambda linear: Linear2p5D(linear, mesh)] * 2
    assert trains_like_the_whole_model(rank.device, deep, (8, 3, 12)) == (4, 8)
    straight, flipped = (lambda linear, flip=flip: Linear3D(linear, mesh, flipped=flip) for flip in (False, True))
    assert trains_like_the_whole_model(rank.device, [straight, flipped], (8, 3, 12)) == (8, 8)
    # Without the flip, the second layer has to move its input, and is still right.
    trains_like_the_whole_model(rank.device, [straight, straight], (8, 12))


def test_2d_on_nine_ranks():
    launch(on_a_square, 3, ranks=LaunchConfig(count=9))


def test_2p5d_and_3d_on_eight_ranks():
    launch(on_a_cube, ranks=LaunchConfig(count=8))


@pytest.mark.gpu
def test_the_layers_over_nccl():
    def on_one_gpu(rank):
        square, cube = (init_device_mesh("cuda", shape) for shape in ((1, 1), (1, 1, 1)))
        for layer, mesh in ((Linear2D, square), (Linear2p5D, cube), (Linear3D, cube)):
            layers = [lambda linear, layer=layer, mesh=mesh: layer(linear, mesh)] * 2
            trains_like_the_whole_model(rank.device, layers, (4, 3, 12))

    launch(on_one_gpu, ranks=LaunchConfig(kind="gpu", isolate=True))
    if torch.cuda.device_count() >= 4:
        launch(on_a_square, 2, ranks=LaunchConfig(count=4, kind="gpu"))
    if torch.cuda.device_count() >= 8:
        launch(on_a_cube, ranks=LaunchConfig(count=8, kind="gpu"))


def test_without_torch_the_layers_name_the_extra():
    script = "import sys; sys.modules['torch'] = None; from shardwise import Linear2D; Linear2D(None, None)"
    assert (
        "needs the `run` extra" in subprocess.run([sys.executable, "-c", script], capture_output=True).stderr.decode()
    )
