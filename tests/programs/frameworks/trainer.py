"""Fine-tunes distilgpt2 with Hugging Face's Trainer. Any number of ranks that divides 4 ends with the same weights."""

import argparse
import os

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, Trainer, TrainingArguments, set_seed

MODEL = "distilbert/distilgpt2"
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
GLOBAL_BATCH, STEPS, TOKENS = 4, 2, 8

parser = argparse.ArgumentParser()
parser.add_argument("weights")
parser.add_argument("--tiny", action="store_true", help="a small random GPT-2, which needs no download")
options = parser.parse_args()

set_seed(0)
if options.tiny:
    config = GPT2Config(vocab_size=64, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0, **NO_DROPOUT)
    model = AutoModelForCausalLM.from_config(config)
    tokens = torch.randint(64, (GLOBAL_BATCH * STEPS, TOKENS))
else:
    model = AutoModelForCausalLM.from_pretrained(MODEL, **NO_DROPOUT)
    texts = [f"Node {n} of the cluster has waited for {n * 7} seconds now." for n in range(GLOBAL_BATCH * STEPS)]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = tokenizer(texts, max_length=TOKENS, truncation=True, return_tensors="pt").input_ids
rows = [{"input_ids": row, "labels": row} for row in tokens]

arguments = TrainingArguments(
    output_dir=f"{options.weights}.run",
    use_cpu=not torch.cuda.is_available(),
    per_device_train_batch_size=GLOBAL_BATCH // int(os.environ.get("WORLD_SIZE", 1)),
    max_steps=STEPS,
    optim="sgd",
    learning_rate=0.1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    ddp_find_unused_parameters=False,
)
trainer = Trainer(model=model, args=arguments, train_dataset=rows, eval_dataset=rows[:GLOBAL_BATCH])
trainer.train()
trainer.evaluate()
if trainer.is_world_process_zero():
    torch.save(torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu(), options.weights)
    print(f"ranks: {arguments.world_size}, device: {arguments.device}")
