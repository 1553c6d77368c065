"""Trains a Llama with random weights, large enough to keep the GPU busy.

`training.py eager|compiled SECONDS` prints its process id, and then its steady step in seconds.
"""

import os
import statistics
import sys
import time

import torch
import transformers

if __name__ == "__main__":
    how, seconds = sys.argv[1], float(sys.argv[2])
    print(os.getpid(), flush=True)
    torch.manual_seed(0)
    shape = transformers.LlamaConfig(
        hidden_size=2048, intermediate_size=5632, num_hidden_layers=8, num_attention_heads=16
    )
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(shape).bfloat16()
        tokens = torch.randint(0, shape.vocab_size, (4, 2048))
    optimiser = torch.optim.AdamW(model.parameters())
    forward = torch.compile(model) if how == "compiled" else model
    steps = []
    while len(steps) < 4 or sum(steps[2:]) < seconds:  # the first two compile and probe
        began = time.perf_counter()
        forward(tokens, labels=tokens).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        torch.cuda.synchronize()
        steps.append(time.perf_counter() - began)
    print(statistics.mean(steps[len(steps) // 2 :]))
