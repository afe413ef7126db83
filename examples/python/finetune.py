"""Fine-tunes distilgpt2 for a few steps. The losses are the same all three ways.

python finetune.py
torchrun --nproc-per-node 2 finetune.py --parallel ddp
torchrun --nproc-per-node 2 finetune.py --parallel fsdp2
"""

import os

import task
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

parser = task.parser(__doc__, model="distilbert/distilgpt2")
parser.add_argument("--parallel", choices=["ddp", "fsdp2"])
parser.add_argument("--backend", default="ccl")
parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
arguments = parser.parse_args()

if arguments.device == "cuda":
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
model, data = task.load(arguments.model, arguments.steps)
model, data = model.to(arguments.device), data.to(arguments.device)

rank, size = 0, 1
if arguments.parallel:
    dist.init_process_group(arguments.backend)
    rank, size = dist.get_rank(), dist.get_world_size()
    if task.BATCH % size != 0:
        parser.error(f"{size} ranks cannot share a batch of {task.BATCH}")
if arguments.parallel == "ddp":
    model = torch.nn.parallel.DistributedDataParallel(model)
elif arguments.parallel == "fsdp2":
    mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, arguments.device)
    for module in [*model.transformer.h, model]:
        fully_shard(module, mesh=mesh)

# A trained model diverges at the rate that suits a new one.
rate = task.LEARNING_RATE if arguments.model in task.BUILT_IN else task.LEARNING_RATE / 10
optimizer = torch.optim.SGD(model.parameters(), lr=rate)
run = task.Run()
for batch in data.split(task.BATCH):
    loss = model(batch[rank::size], labels=batch[rank::size]).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if arguments.parallel:
        dist.all_reduce(loss.detach())
    run.step(loss.item() / size)

if rank == 0:
    run.report()
if arguments.parallel:
    dist.destroy_process_group()
