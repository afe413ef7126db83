"""The commands of docs/frameworks.md reach the weights of one process on the whole batch.

The suite has sourced `env/vars.sh` of an installed tree. `TEST_BINDINGS` is a folder into which it has
installed the optional package.
"""

import os
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from ccl_rs.torch import ProcessGroupCCL
from pages import blocks, commands
from ranks import ROOT, forked, run
from torch_ranks import calls_made
from transformers import GPT2LMHeadModel, Trainer  # noqa: F401 (each forked rank would import them again)

PAGE = "frameworks.md"
STEPS = 5

torch.set_num_threads(1)


def launch(line, check):
    """Runs a command of the docs on forked ranks, and gives `check` the script's variables on each."""
    words = shlex.split(line)
    variables = dict(word.split("=") for word in words if word.startswith("CCL_"))
    size = int(words[words.index("--nproc-per-node") + 1]) if "torchrun" in words else 1
    script = next(word for word in words if word.endswith(".py"))

    def body(rank):
        os.environ["LOCAL_RANK"] = str(rank)
        sys.path.insert(0, str((ROOT / script).parent))
        sys.argv = [*words[words.index(script) :], "--model=tiny", f"--steps={STEPS}"]
        check(runpy.run_path(str(ROOT / script), run_name="__main__"))

    forked(body, size, LOCAL_WORLD_SIZE=size, **variables)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    """The losses and weights of one process. A child trains, as autograd's threads do not survive a fork."""
    path = tmp_path_factory.mktemp("alone") / "result"
    (line,) = commands("pytorch.md", "python examples/python/finetune.py")
    launch(line, lambda it: torch.save((it["run"].losses, dict(it["model"].named_parameters())), path))
    losses, weights = torch.load(path)
    assert losses[-1] < losses[0] - 0.01
    return losses, weights


def matches(script, alone, backend):
    torch.testing.assert_close(script["weights"], alone[1], atol=2e-7, rtol=1e-6)
    assert script["run"].losses == pytest.approx(alone[0], abs=1e-4)
    assert isinstance(dist.group.WORLD, ProcessGroupCCL) and dist.get_backend() == backend


def in_place_of_gloo(line, alone):
    def check(script):
        matches(script, alone, "gloo")
        assert calls_made() >= 2 * STEPS

    launch(line, check)


@pytest.mark.parametrize("line", commands("pytorch.md", "finetune.py --parallel"), ids=["ddp", "fsdp2"])
def test_finetune(alone, line):
    def check(script):
        assert script["run"].losses == pytest.approx(alone[0], abs=1e-5)

    launch(line, check)


@pytest.mark.parametrize("script", ["with_accelerate.py", "with_trainer.py"])
def test_in_place_of_gloo(alone, script, capfd):
    in_place_of_gloo(*commands(PAGE, script), alone)
    assert capfd.readouterr().err.count("CCL_TORCH_REPLACE") == 1


def each_zero_stage(line, test, bindings):
    """DeepSpeed chooses its backend when it is imported, so a child does that for all the stages."""

    def body(_):
        sys.path += [os.environ["TEST_BINDINGS"]] if bindings else []
        import deepspeed

        # Only inference uses this extension, which would double the time spent compiling.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        if bindings:
            deepspeed.accelerator.get_accelerator().create_op_builder("CCLCommBuilder").load()
        for stage in 1, 2, 3:
            test(f"{line} --stage {stage}")

    forked(body, 1)


def test_deepspeed_in_place_of_gloo(alone):
    line = commands(PAGE, "with_deepspeed.py")[0]
    each_zero_stage(line, lambda line: in_place_of_gloo(line, alone), bindings=False)


def test_deepspeeds_inference_all_reduce():
    def body(rank):
        os.environ["LOCAL_RANK"] = str(rank)
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        deepspeed.init_distributed("gloo")
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            deepspeed.comm.inference_all_reduce(total := torch.full([3], rank + 1, dtype=torch.bfloat16))
        assert total.tolist() == [3] * 3 and "ccl::all_reduce_" in [event.name for event in profile.events()]
        deepspeed.comm.inference_all_reduce(most := torch.tensor([rank + 1]), deepspeed.comm.ReduceOp.MAX)
        assert most == 2

    forked(body, CCL_TORCH_REPLACE="gloo")


def test_deepspeed_on_its_oneccl_extension(alone, monkeypatch):
    def check(script):
        matches(script, alone, "ccl")
        assert (
            f"{os.path.realpath(os.environ['CCL_ROOT'])}/lib/libccl.so.2"
            in Path("/proc/self/maps").read_text()
        )
        # Only we check that ranks agree, and PyTorch's groups see nothing of this call.
        before = calls_made()
        with pytest.raises(RuntimeError, match="(?s)(?=.*rank 1)(?=.*1000)(?=.*1001)"):
            script["deepspeed"].comm.all_reduce(torch.ones(1000 + dist.get_rank()))
        assert calls_made() == before

    monkeypatch.setenv("CXX", str(Path(__file__).with_name("quick-c++")))
    line = commands(PAGE, "with_deepspeed.py")[1]
    each_zero_stage(line, lambda line: launch(line, check), bindings=True)


def test_a_script_for_intels_binding():
    def body(_):
        sys.path.append(os.environ["TEST_BINDINGS"])
        exec(*blocks(PAGE, "python"), names := {})
        module = names["oneccl_bindings_for_pytorch"]
        assert isinstance(dist.group.WORLD, module.ProcessGroupCCL)
        assert module.is_available([names["total"]])
        assert run(["bash", "-ec", 'source "$0"/env/setvars.sh', module.cwd]) == ""

    forked(body)
