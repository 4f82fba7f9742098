"""Tiny runs that can be stopped and resumed. Every process has the same batch, so their number changes no step."""

import torch
import transformers

from tests.trainers import EXPERTS, SIZES, randomized

CONFIGS = {
    "tied": {"model_type": "llama", **SIZES, "tie_word_embeddings": True},
    "moe": {"model_type": "qwen3_moe", **SIZES, **EXPERTS},
}


def new_model(kind, blank=False):
    """A `blank` one has other weights than the run started from."""
    config = transformers.AutoConfig.for_model(**CONFIGS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    return model if blank else randomized(model).train()


def two_groups(model, kind=torch.optim.AdamW, **settings):
    matrices, vectors = ([p for p in model.parameters() if (p.ndim > 1) == decays] for decays in (True, False))
    groups = [{"params": matrices, "weight_decay": 0.5}, {"params": vectors, "weight_decay": 0.0}]
    return kind(groups, **{"lr": 0.01} | settings)


def new_scheduler(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


def loss_at(model, step):
    tokens = torch.randint(SIZES["vocab_size"], (2, 12), generator=torch.Generator().manual_seed(step))
    return model(tokens, labels=tokens).loss


def train(model, optimizer, steps, scheduler=None):
    for step in steps:
        loss_at(model, step).backward()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()
