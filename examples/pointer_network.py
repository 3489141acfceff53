"""A pointer network that learns to sort five numbers, on the fused attention layer."""

import torch
from torch import Tensor, nn

from rnnserve.torch import AdditiveAttention


class Pointer(nn.Module):
    def __init__(self, size: int = 48) -> None:
        super().__init__()
        self.embedding = nn.Linear(1, size)
        self.encoder = nn.GRU(size, size, batch_first=True)
        self.decoder = nn.GRUCell(size, size)
        self.attention = AdditiveAttention(2 * size, 2 * size, size)

    def forward(self, numbers: Tensor, order: Tensor | None = None) -> Tensor:
        """Scores of [batch, step, position]. Without `order`, it follows its own choices."""
        embedded = self.embedding(numbers[..., None])
        outputs, (state,) = self.encoder(embedded)
        memory = torch.cat([embedded, outputs], -1)
        keys = self.attention.w_h(memory)  # once, for all the steps
        taken = torch.zeros_like(numbers, dtype=torch.bool)
        chosen, scores = torch.zeros_like(state), []
        for step in range(numbers.shape[1]):
            state = self.decoder(chosen, state)
            query = torch.cat([state, chosen], -1)
            scores.append(self.attention.scores(query, memory, taken, keys=keys))
            place = scores[-1].argmax(-1) if order is None else order[:, step]
            taken = taken | nn.functional.one_hot(place, numbers.shape[1]).bool()
            chosen = embedded[torch.arange(len(numbers)), place]
        return torch.stack(scores, 1)


def train(steps: int = 500) -> float:
    """Returns the share of new lists that it sorts without a mistake."""
    torch.manual_seed(0)
    model = Pointer()
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(steps):
        numbers = torch.rand(64, 5)
        order = numbers.argsort()
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(numbers, order).mT, order).backward()
        optimiser.step()
    numbers = torch.rand(500, 5)
    return float((model(numbers).argmax(-1) == numbers.argsort()).all(-1).float().mean())


if __name__ == "__main__":
    print(f"{train():.0%} of new lists are sorted")
