"""PyTorch DDP on Gloo, with its tuning guide's settings for eager mode. One batch, held in memory."""

import os

import torch
from torch import nn
from torch.nn import functional

from benchmarks.workloads import WORKLOADS, compete, milliseconds_per_step, samples

RANK, SIZE = (int(os.environ[f"OMPI_COMM_WORLD_{part}"]) for part in ("RANK", "SIZE"))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(65, 128), nn.Embedding(64, 128)
        block = nn.TransformerEncoderLayer(128, 4, 512, 0.0, "gelu", batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(block, 4, nn.LayerNorm(128), enable_nested_tensor=False)
        self.head, self.mask = nn.Linear(128, 65), nn.Transformer.generate_square_subsequent_mask(64)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.tokens(tokens) + self.positions.weight, self.mask, is_causal=True))


def build(name: str) -> nn.Module:
    def head(features: int, outputs: int) -> list[nn.Module]:
        return [nn.Flatten(), nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, outputs)]

    layers: list[nn.Module] = []
    if name == "transformer":
        return Transformer()
    if name == "mlp":
        return nn.Sequential(nn.Linear(784, 256), nn.ReLU(), *head(256, 10))
    if name == "cnn":
        for sizes in ((1, 32), (32, 64)):
            layers += [nn.Conv2d(*sizes, 3), nn.ReLU(), nn.MaxPool2d(2)]
        return nn.Sequential(*layers, *head(1600, 10)).to(memory_format=torch.channels_last)
    for sizes in ((4, 16), (16, 32), (32, 64)):
        layers += [nn.Conv3d(*sizes, 3, padding=1), nn.BatchNorm3d(sizes[1]), nn.ReLU(), nn.AvgPool3d(2)]
    return nn.Sequential(*layers, *head(4096, 4)).to(memory_format=torch.channels_last_3d)


def measure(name: str) -> float:
    model = nn.parallel.DistributedDataParallel(build(name), gradient_as_bucket_view=True, static_graph=True)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    x, y = map(torch.from_numpy, samples(name, WORKLOADS[name].batch_per_rank, RANK))
    x, y = x.movedim(-1, 1), y if name == "cnn3d" else y.long().flatten()
    loss = functional.mse_loss if name == "cnn3d" else functional.cross_entropy

    def step() -> None:
        optimizer.zero_grad(set_to_none=True)
        loss(model(x).flatten(0, -2), y).backward()
        optimizer.step()

    return milliseconds_per_step(name, step)


if __name__ == "__main__":
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // SIZE))
    address = f"tcp://127.0.0.1:{os.environ['BENCHMARK_PORTS'].split()[0]}"
    torch.distributed.init_process_group("gloo", address, rank=RANK, world_size=SIZE)
    compete(measure, RANK)
    torch.distributed.destroy_process_group()
