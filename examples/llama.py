"""Trains a Llama with random weights for 20 steps. It needs PyTorch and transformers.

kerntrace run --auto --operators -o before.pftrace examples/llama.py
kerntrace run --auto --operators -o after.pftrace examples/llama.py --fixed
"""

import statistics
import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRMSNorm

SHAPE = LlamaConfig(
    hidden_size=2048, intermediate_size=5632, num_hidden_layers=8, num_attention_heads=16
)


def fused_norm(self, x):
    return torch.nn.functional.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon)


if __name__ == "__main__":
    if "--fixed" in sys.argv:
        LlamaRMSNorm.forward = fused_norm
    torch.manual_seed(0)
    with torch.device("cuda"):
        model = LlamaForCausalLM(SHAPE).bfloat16()
        tokens = torch.randint(0, SHAPE.vocab_size, (4, 2048))
    optimiser = torch.optim.AdamW(model.parameters())
    losses, seconds = [], []
    for _ in range(20):
        began = time.perf_counter()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())  # which waits for the step
        seconds.append(time.perf_counter() - began)
    print(f"{1000 * statistics.median(seconds[5:]):.1f} ms a step; first loss {losses[0]:.3f}")
