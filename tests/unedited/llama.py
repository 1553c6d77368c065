"""Training steps of a small Llama with random weights: `llama.py [eager|compiled] [STEPS]`."""

import hashlib
import sys

import torch
import transformers

if __name__ == "__main__":
    how, steps = [*sys.argv[1:], *("eager", "2")[len(sys.argv) - 1 :]]
    torch.manual_seed(0)
    shape = transformers.LlamaConfig(
        hidden_size=1024, intermediate_size=2816, num_hidden_layers=2, num_attention_heads=8
    )
    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(shape).bfloat16()
        tokens = torch.randint(0, shape.vocab_size, (4, 128))
    optimiser = torch.optim.AdamW(model.parameters())
    forward = torch.compile(model) if how == "compiled" else model
    for _ in range(int(steps)):
        forward(tokens, labels=tokens).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    digest = hashlib.sha256()
    for each in model.parameters():
        digest.update(each.detach().cpu().view(torch.uint8).numpy())
    print("digest", digest.hexdigest())
