import hashlib

import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width=2048):
        super().__init__()
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.expand, self.shrink = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x):
        heads = self.project(self.first(x)).unflatten(-1, (3, 16, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.merge(attended.transpose(1, 2).flatten(2))
        return x + self.shrink(nn.functional.gelu(self.expand(self.second(x))))


if __name__ == "__main__":
    torch.manual_seed(0)
    block = torch.compile(Block().cuda().half())
    with torch.no_grad():
        result = block(torch.randn(2, 128, 2048, dtype=torch.float16, device="cuda"))
    print("digest", hashlib.sha256(result.cpu().numpy()).hexdigest())
