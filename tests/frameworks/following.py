"""A tiny Llama that trains under FSDP2, and the measure of whether an engine follows it."""

import torch
from torch.distributed.fsdp import fully_shard

from tests.layouts.presets import zoo

SIZES = {"hidden_size": 128, "head_dim": 32, "max_position_embeddings": 256, "tie_word_embeddings": True}
PROMPT = [3 + (7 * position**2) % 60 for position in range(140)]
"""It is longer than a block of the prefix cache."""


def tiny_llama(seed, **changes):
    return zoo.random_model("llama", seed, **SIZES | changes)


def error_of(model, answer):
    """`answer` has the tokens that an engine has generated after the prompt, each with its log-probability."""
    tokens, served = (torch.tensor(column) for column in zip(*answer, strict=True))
    with torch.no_grad():
        logits = model(torch.cat([torch.tensor(PROMPT), tokens])[None]).logits[0, len(PROMPT) - 1 : -1]
    return (logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0] - served).abs().max().item()


class FsdpTrainer:
    """All processes of the default group make one. `ask(server)` gives that server's answer to the prompt."""

    def __init__(self, ask, **changes):
        self.model, self._ask, self.errors = tiny_llama(seed=1, **changes), ask, []
        for module in (*self.model.model.layers, self.model):
            fully_shard(module)

    def step_and_sync(self, sync, run=None, **options):
        tokens, optimizer = torch.tensor([PROMPT]), torch.optim.SGD(self.model.parameters(), lr=0.05)
        self.model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        stale = self._errors(sync)  # which also puts the prompt into the prefix cache
        assert min(stale) > 0.003, f"{stale}: the check below would prove nothing"
        stats = (run or sync.run)(**options)
        self.errors += self._errors(sync)
        assert sync.versions() == dict.fromkeys(sync.servers, stats.version)
        return stats

    def _errors(self, sync):
        return [error_of(self.model, self._ask(server)) for server in sync.servers]
