"""Trains a small network data-parallel while its ranks are killed at random moments.

Each replacement gets the weights and the optimiser's state by broadcast, and the job ends with exactly the
loss that it has without --kill:

    ccl run -n 2 --replace 10 python examples/python/repair.py --kill
"""

import io
import os
import random
import signal
import sys
import threading

import ccl_rs
import torch
from torch import nn

STEPS = 200


class Trainer:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.003)
        self.step = 0

    def loss(self, comm: ccl_rs.Communicator) -> torch.Tensor:
        """On a batch that depends only on the step and the rank."""
        generator = torch.Generator().manual_seed(self.step * comm.size + comm.rank)
        inputs = torch.randn(32, 8, generator=generator)
        return nn.functional.mse_loss(self.model(inputs), inputs.sin().sum(1, keepdim=True))

    def train_one_step(self, comm: ccl_rs.Communicator) -> None:
        self.optimizer.zero_grad()
        self.loss(comm).backward()
        with comm.group() as group:
            for parameter in self.model.parameters():
                group.allreduce(parameter.grad, "avg")
        # Nothing that lasts has changed so far, so a step that failed can be done again.
        self.optimizer.step()
        self.step += 1

    def catch_up(self, comm: ccl_rs.Communicator) -> None:
        """Takes the state of the rank that has come furthest.

        A newcomer has not begun, and a step that failed on some survivors may have completed on others.
        """
        steps = torch.zeros(comm.size, dtype=torch.int64)
        steps[comm.rank] = self.step
        comm.allreduce(steps)
        root = int(steps.argmax())

        saved = io.BytesIO()
        if comm.rank == root:
            torch.save((self.model.state_dict(), self.optimizer.state_dict()), saved)
        length = torch.tensor([saved.tell()])
        comm.broadcast(length, root=root)
        state = bytearray(saved.getvalue()) if comm.rank == root else bytearray(int(length))
        comm.broadcast(torch.frombuffer(state, dtype=torch.uint8), root=root)

        model, optimizer = torch.load(io.BytesIO(state))
        self.model.load_state_dict(model)
        self.optimizer.load_state_dict(optimizer)
        self.step = int(steps[root])


def train(comm: ccl_rs.Communicator, trainer: Trainer, fatal_step: int) -> float:
    """Trains to the end, and gives the loss."""
    trainer.catch_up(comm)
    if comm.is_newcomer:
        print(f"rank {comm.rank} is back at step {trainer.step}", flush=True)
    killer = threading.Timer(random.uniform(0, 0.002), os.kill, (os.getpid(), signal.SIGKILL))
    while trainer.step < STEPS:
        if trainer.step >= fatal_step and killer.ident is None:
            killer.start()
        if trainer.step >= fatal_step + 10:
            killer.join()
        trainer.train_one_step(comm)
    loss = trainer.loss(comm).detach().reshape(1)
    comm.allreduce(loss, "avg")
    return loss.item()


def main() -> None:
    trainer = Trainer()
    comm = ccl_rs.init()
    is_doomed = "--kill" in sys.argv and not comm.is_newcomer
    fatal_step = random.randrange(STEPS - 20) if is_doomed else STEPS
    while True:
        try:
            loss = train(comm, trainer, fatal_step)
            break
        # The second is what a rank sees if another has begun to repair before it noticed the loss.
        except (ccl_rs.RankLostError, ccl_rs.AbortedError):
            comm = comm.repair().communicator
    if comm.rank == 0:
        print(f"loss {loss!r} after {STEPS} steps")
    comm.close()


if __name__ == "__main__":
    main()
