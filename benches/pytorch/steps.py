"""Times a training step of the examples on two ranks, with our backend in Gloo's place and with Gloo."""

import argparse
import contextlib
import io
import runpy
import statistics
import sys
from pathlib import Path

import transformers
from jobs import on_ranks, print_heading, print_row
from transformers import GPT2LMHeadModel, Trainer  # noqa: F401 (each forked rank would import them again)

EXAMPLES = Path(__file__).parents[2] / "examples/python"
SCRIPTS = {
    "ddp": ["finetune.py", "--backend=gloo", "--parallel=ddp"],
    "fsdp2": ["finetune.py", "--backend=gloo", "--parallel=fsdp2"],
    "accelerate": ["with_accelerate.py"],
    "trainer": ["with_trainer.py"],
    "zero1": ["with_deepspeed.py", "--stage=1"],
    "zero2": ["with_deepspeed.py", "--stage=2"],
    "zero3": ["with_deepspeed.py", "--stage=3"],
}


def train(command: list[str]) -> tuple[float, list[float]]:
    """The milliseconds of the median step, and the losses."""
    sys.argv, sys.path[0] = command, str(EXAMPLES)
    with contextlib.redirect_stdout(io.StringIO()):
        run = runpy.run_path(str(EXAMPLES / command[0]), run_name="__main__")["run"]
    return 1000 * run.seconds, run.losses


def compare(name: str, options: list[str], turns: int) -> None:
    command = SCRIPTS[name] + options
    if "with_deepspeed.py" in command:
        import deepspeed

        # Only inference uses this extension, which takes a minute to compile.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    runs = [
        [on_ranks(lambda: train(command), CCL_TORCH_REPLACE=replaced) for replaced in ("gloo", "")]
        for _ in range(turns)
    ]
    ours, gloo = (statistics.median(step for step, _ in side) for side in zip(*runs, strict=True))
    (_, our_losses), (_, gloo_losses) = runs[0]
    apart = max(abs(a - b) for a, b in zip(our_losses, gloo_losses, strict=True))
    print_row(name, f"{ours:,.1f}", f"{gloo:,.1f}", f"{gloo / ours:.2f}", f"{apart:.0e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to the scripts.")
    parser.add_argument("scripts", nargs="+", choices=SCRIPTS)
    parser.add_argument("--turns", type=int, default=1, help="how often each backend runs")
    parser.add_argument("--model", default="untrained", help="as the scripts take it")
    arguments, options = parser.parse_known_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print_heading("script", "ours (ms a step)", "Gloo", "Gloo / ours", "losses differ by")
    for name in arguments.scripts:
        compare(name, [*options, f"--model={arguments.model}"], arguments.turns)
