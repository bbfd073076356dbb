"""relu(x) ** 2 as a layer of a model that is compiled whole, and trained."""

import copy

import torch
from torch import nn

import pto_inductor.language as pl

ROWS, WIDTH = 16, 128


@pl.jit
def relu_times(
    x: pl.Tensor[[pl.DYNAMIC, WIDTH], pl.DT_FP32],
    y: pl.Tensor[[pl.DYNAMIC, WIDTH], pl.DT_FP32],
    out: pl.Tensor[[pl.DYNAMIC, WIDTH], pl.DT_FP32],
    scale: pl.DT_FP32,
):
    tile = pl.TileType(shape=[ROWS, WIDTH], dtype=pl.DT_FP32, target_memory=pl.MemorySpace.Vec)
    x_tiles = pl.make_tile_group(type=tile, mutex_ids="auto", depth=2)
    y_tiles = pl.make_tile_group(type=tile, mutex_ids="auto", depth=2)

    with pl.section_vector():
        for row in pl.range(pl.get_block_idx() * ROWS, x.shape[0], pl.get_block_num() * ROWS):
            a, b = x_tiles.next(), y_tiles.next()
            valid = [pl.min(ROWS, x.shape[0] - row), WIDTH]
            pl.set_validshape(a, valid)
            pl.set_validshape(b, valid)
            pl.load(a, x, [row, 0])
            pl.load(b, y, [row, 0])
            pl.relu(a, a)
            pl.mul(a, a, b)
            pl.mul(a, a, scale)
            pl.store(out, a, [row, 0])


class SquaredRelu(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        out = torch.empty_like(x)
        relu_times[None, 4](x, x, out, 1.0)
        return out

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        out = torch.empty_like(x)
        relu_times[None, 4](x, gradient.contiguous(), out, 2.0)
        return out


class Network(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.up, self.activation, self.down = nn.Linear(16, WIDTH), activation, nn.Linear(WIDTH, 1)

    def forward(self, x):
        return self.down(self.activation(self.up(x)))


torch.manual_seed(0)
x = torch.randn(100, 16)
y = x[:, :1] * x[:, 1:2]
model = Network(lambda hidden: SquaredRelu.apply(hidden))
twin = copy.deepcopy(model)
twin.activation = lambda hidden: hidden.relu() ** 2

compiled = torch.compile(model, backend="pto", fullgraph=True)
losses = {compiled: [], twin: []}
for network, history in losses.items():
    optimizer = torch.optim.SGD(network.parameters(), lr=0.05)
    for _ in range(20):
        loss = nn.functional.mse_loss(network(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        history.append(loss.item())

torch.testing.assert_close(losses[compiled], losses[twin], atol=1e-4, rtol=1e-4)
print(f"training is right: the loss fell from {losses[compiled][0]:.3f} to {losses[compiled][-1]:.3f}")
