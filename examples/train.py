"""Trains a small PyTorch model whose activation, forward and backward, is a pair of tkc kernels."""

from pathlib import Path

import torch

import tkc

kernels = tkc.load(Path(__file__).with_suffix(".tk"))
swiglu = tkc.torch_op(kernels.swiglu, backward=kernels.swiglu_backward)


class Model(torch.nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.gate, self.up, self.down = torch.nn.Linear(2, width), torch.nn.Linear(2, width), torch.nn.Linear(width, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down(swiglu(self.gate(x), self.up(x)))


def train(steps: int = 500) -> tuple[float, float]:
    """Fits sin(x) * cos(y), and returns the first and the last loss."""
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    losses = []
    for _ in range(steps):
        points = 4 * torch.rand(256, 2, device=device) - 2
        loss = torch.nn.functional.mse_loss(model(points), points[:, :1].sin() * points[:, 1:].cos())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses[0], losses[-1]


if __name__ == "__main__":
    print("the loss fell from {:.4f} to {:.4f}".format(*train()))
