"""A training loop of one's own with Accelerate: distilgpt2, gradient accumulation, and gathered metrics."""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import gather_object, set_seed
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"

accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=2)
set_seed(0)
with accelerator.main_process_first():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL)
texts = [f"Node {n} of the cluster has waited for {n * 7} seconds now." for n in range(8)]
tokens = tokenizer(texts, max_length=8, truncation=True, return_tensors="pt").input_ids
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(tokens, batch_size=2, shuffle=True))

seen = 0
for batch in loader:
    with accelerator.accumulate(model):
        accelerator.backward(model(batch, labels=batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    seen += len(accelerator.gather_for_metrics(batch))
assert seen == len(texts), seen
ranks = gather_object([accelerator.process_index])
if accelerator.is_main_process:
    torch.save(torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu(), sys.argv[1])
    print(f"ranks: {len(set(ranks))}, device: {accelerator.device}")
accelerator.end_training()
