"""A wrapper of your own: a linear layer whose input is rotated first.

Publisher(model, wrappers=[HADAMARD], checkpoints="ckpt")   # saves hadamard_config.json too
model = HADAMARD.restore(AutoModelForCausalLM.from_pretrained("ckpt/step-1"), "ckpt/step-1")
Receiver(model, wrappers=[HADAMARD])
"""

import torch

import weightsync


class HadamardLinear(torch.nn.Module):
    """Rotates each `size` inputs, a power of two, by a Hadamard matrix with random signs."""

    rotation: torch.Tensor

    def __init__(self, linear: torch.nn.Linear, size: int, seed: int = 0) -> None:
        super().__init__()
        self.linear, self.size, self.seed = linear, size, seed
        rotation = torch.ones(1, 1)
        while len(rotation) < size:
            rotation = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), rotation)
        signs = torch.randint(2, (size, 1), generator=torch.Generator().manual_seed(seed)) * 2 - 1
        self.register_buffer("rotation", (rotation * signs / size**0.5).to(linear.weight))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rotated = (x.unflatten(-1, (-1, self.size)) @ self.rotation).flatten(-2)
        output: torch.Tensor = self.linear(rotated)
        return output


HADAMARD = weightsync.Wrapper(
    HadamardLinear,
    inner="linear",
    sidecar="hadamard_config.json",
    settings=lambda wrapper: {"size": wrapper.size, "seed": wrapper.seed},
    wrap=lambda linear, settings: HadamardLinear(linear, **settings),
)
