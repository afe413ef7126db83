"""Fine-tunes with DDP on two ranks over TCP, in each wire format, and compares the losses."""

import argparse
import functools

import transformers
from jobs import on_ranks, print_heading, print_row
from steps import train

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="small", help="a model's folder, or one that the example builds")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--wires", nargs="+", default=["int8"], choices=["bf16", "int8"])
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    command = ["finetune.py", "--parallel=ddp", f"--model={arguments.model}", f"--steps={arguments.steps}"]
    print_heading("CCL_WIRE", "first loss", "last loss", "from exact, at the last step", "at the worst step")
    exact: list[float] = []
    for wire in ["exact", *arguments.wires]:
        apart = {"CCL_ATL_SHM": "0", "CCL_ATL_TRANSPORT": "tcp"}
        _, losses = on_ranks(functools.partial(train, command), CCL_WIRE=wire, **apart)
        exact = exact or losses
        errors = [abs(loss / right - 1) for loss, right in zip(losses, exact, strict=True)]
        print_row(wire, f"{losses[0]:.4f}", f"{losses[-1]:.4f}", f"{errors[-1]:.3%}", f"{max(errors):.3%}")
