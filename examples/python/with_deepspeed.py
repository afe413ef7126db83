"""An ordinary DeepSpeed script: `CCL_TORCH_REPLACE=gloo torchrun --nproc-per-node 2 with_deepspeed.py`."""

import deepspeed
import task
import torch

parser = task.parser(__doc__)
parser.add_argument("--stage", type=int, default=2, choices=[1, 2, 3], help="of ZeRO")
parser.add_argument("--local_rank", type=int, help="set by the deepspeed launcher")
arguments = parser.parse_args()

deepspeed.init_distributed()
rank, size = deepspeed.comm.get_rank(), deepspeed.comm.get_world_size()
model, data = task.load(arguments.model, arguments.steps)
engine, *_ = deepspeed.initialize(
    model=model,
    optimizer=torch.optim.SGD(model.parameters(), lr=task.LEARNING_RATE),
    config={
        "train_batch_size": task.BATCH,
        "gradient_clipping": 0.0,
        "zero_optimization": {"stage": arguments.stage, "reduce_bucket_size": 4_000_000},
        "zero_allow_untested_optimizer": True,
    },
)

run = task.Run()
for batch in data.split(task.BATCH):
    loss = engine(batch[rank::size], labels=batch[rank::size]).loss
    engine.backward(loss)
    engine.step()
    deepspeed.comm.all_reduce(total := loss.detach().clone())
    run.step(total.item() / size)

with deepspeed.zero.GatheredParameters(list(model.parameters()), enabled=arguments.stage == 3):
    weights = {name: weight.detach().clone() for name, weight in model.named_parameters()}
if rank == 0:
    run.report()
