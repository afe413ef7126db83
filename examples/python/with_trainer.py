"""An ordinary Transformers script: `CCL_TORCH_REPLACE=gloo torchrun --nproc-per-node 2 with_trainer.py`."""

import os
import tempfile
from typing import Any

import task
from transformers import Trainer, TrainerCallback, TrainingArguments

arguments = task.parser(__doc__).parse_args()
model, data = task.load(arguments.model, arguments.steps)


class Record(TrainerCallback):
    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "loss" in logs:
            run.step(logs["loss"])


with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=task.BATCH // int(os.environ.get("WORLD_SIZE", 1)),
        train_sampling_strategy="sequential",
        max_steps=arguments.steps,
        optim="sgd",
        learning_rate=task.LEARNING_RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        average_tokens_across_devices=False,
        ddp_find_unused_parameters=False,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    # Nothing predicts a sequence's first token, but the Trainer would count it when it averages the loss.
    labels = data.clone()
    labels[:, 0] = -100
    sequences = [{"input_ids": tokens, "labels": wanted} for tokens, wanted in zip(data, labels, strict=True)]
    trainer = Trainer(model, settings, train_dataset=sequences, callbacks=[Record()])
    run = task.Run()
    trainer.train()

weights = dict(model.named_parameters())
if trainer.is_world_process_zero():
    run.report()
