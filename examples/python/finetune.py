"""Fine-tunes a language model from Hugging Face on a text file, to the same bits on any ranks.

    mpirun -n 3 python finetune.py TEXT FOLDER [--model distilbert/distilgpt2] [--steps 100]

Kill it at any time: the same command resumes, on any number of ranks.
"""

import argparse
import os
from pathlib import Path

import torch
import transformers

import lockstep.torch as ls

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path)
parser.add_argument("folder")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
parser.add_argument("--save-every", type=int, default=20)
options = parser.parse_args()

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # cuBLAS needs it to be deterministic.
torch.use_deterministic_algorithms(True)
team = ls.init()
tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
tokens = torch.tensor(tokenizer.encode(options.text.read_text(encoding="utf-8-sig")))
samples = tokens.unfold(0, options.length, options.length).to(team.torch_device)

net = transformers.AutoModelForCausalLM.from_pretrained(options.model).train()
model = ls.DataParallel(net.to(team.torch_device), reproducible=True)
optimizer = ls.AdamW(model.parameters(), lr=5e-5, clip=1.0, shard=True)
sampler = ls.Sampler(samples=len(samples), batch=4, grain=1)
checkpoints = ls.Checkpoints(options.folder, keep=1)
checkpoints.track(model=model, optimizer=optimizer, sampler=sampler)
checkpoints.restore()

while sampler.batches < options.steps:
    for grain in sampler.next():
        model.begin(grain)
        loss = model(samples[grain.samples], labels=samples[grain.samples]).loss
        model.add_loss(loss)
        model.backward(loss)
    optimizer.step()
    if team.rank == 0:
        print(f"step={sampler.batches} loss={model.replica.loss()!r}", flush=True)
    if sampler.batches % options.save_every == 0 or sampler.batches == options.steps:
        checkpoints.save(sampler.batches)
