"""What the training examples share: a language model, its data, and how a run is reported."""

import argparse
import itertools
import json
import statistics
import time
from pydoc_data.topics import topics

import torch
import transformers

BATCH = 4
"""Sequences in a step, over all ranks."""

LENGTH = 64
LEARNING_RATE = 0.01
NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
BUILT_IN = {
    "tiny": {
        "n_embd": 32,
        "n_layer": 2,
        "n_head": 2,
        "vocab_size": 256,
        "eos_token_id": 0,
        "bos_token_id": 0,
    },
    "small": {
        "n_embd": 256,
        "n_layer": 4,
        "n_head": 4,
        "vocab_size": 256,
        "eos_token_id": 0,
        "bos_token_id": 0,
    },
    "untrained": {"n_layer": 6},
}


def parser(description: str | None, model: str = "tiny") -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    choices = "a model of the Hub; or tiny, small or untrained (distilgpt2's shape), which are built in code"
    parser.add_argument("--model", default=model, help=choices)
    parser.add_argument("--steps", type=int, default=5)
    return parser


def load(name: str, steps: int) -> tuple[torch.nn.Module, torch.Tensor]:
    """The model, and `BATCH` sequences of Python's reference manual for each step."""
    torch.manual_seed(0)
    text = " ".join(topics["specialnames"].split())
    if name in BUILT_IN:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**BUILT_IN[name], **NO_DROPOUT))
        tokens = list(text.encode())
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, **NO_DROPOUT)
        tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids
    tokens = list(itertools.islice(itertools.cycle(tokens), steps * BATCH * LENGTH))
    return model.train(), torch.tensor(tokens).view(-1, LENGTH)


class Run:
    """The losses and times of the steps."""

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.times = [time.perf_counter()]

    def step(self, loss: float) -> None:
        self.losses.append(loss)
        self.times.append(time.perf_counter())

    @property
    def seconds(self) -> float:
        """The median step, without the first, in which much is set up."""
        steps = [end - start for start, end in itertools.pairwise(self.times)]
        return statistics.median(steps[1:] or steps)

    def report(self) -> None:
        losses = [round(loss, 5) for loss in self.losses]
        print(json.dumps({"losses": losses, "step_ms": round(1000 * self.seconds, 1)}), flush=True)
