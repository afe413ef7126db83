"""An ordinary Accelerate script: `CCL_TORCH_REPLACE=gloo torchrun --nproc-per-node 2 with_accelerate.py`."""

import task
import torch
from accelerate import Accelerator

arguments = task.parser(__doc__).parse_args()
accelerator = Accelerator(cpu=True)
model, data = task.load(arguments.model, arguments.steps)
model, optimizer, loader = accelerator.prepare(
    model,
    torch.optim.SGD(model.parameters(), lr=task.LEARNING_RATE),
    torch.utils.data.DataLoader(data, batch_size=task.BATCH // accelerator.num_processes),
)

run = task.Run()
for batch in loader:
    loss = model(batch, labels=batch).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    run.step(accelerator.gather(loss.detach()).mean().item())

weights = dict(accelerator.unwrap_model(model).named_parameters())
if accelerator.is_main_process:
    run.report()
