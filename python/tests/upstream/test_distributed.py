"""The tests that PyTorch ships for its own backends, in `distributed_test`.

They choose their cases by the backend's name, so they are told that it is Gloo. The groups that they get are
ours, and Gloo is taken away, so that none can pass on it.
"""

import multiprocessing
import os
import unittest
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

os.environ |= {"BACKEND": "gloo", "WORLD_SIZE": "2", "TEMP_DIR": "/nonexistent"}

from torch.testing._internal import common_distributed, common_utils  # noqa: E402
from torch.testing._internal.distributed import distributed_test  # noqa: E402

EXPECTED_TO_RUN = 90
AT_ONCE = 2


class Upstream(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    __test__ = False

    def setUp(self):
        super().setUp()
        self._start_processes(multiprocessing.get_context("fork").Process)

    @classmethod
    def _run(cls, rank, name, *arguments, **named):
        torch.set_num_threads(1)
        os.environ["CCL_TORCH_REPLACE"] = "gloo"
        if name != "test_get_backend":
            start = dist.init_process_group
            dist.init_process_group = lambda backend, **options: start("ccl", **options)
        if name == "test_ddp_logging_data_cpu":
            # DDP logs this name for every backend that is not PyTorch's own.
            dist.get_backend = lambda group=None: "custom"
        c10d = dist.distributed_c10d
        # At the debug level DETAIL, PyTorch compares the ranks' calls through a Gloo group of its own.
        with_gloo = mock.patch.object(c10d, "ProcessGroupGloo", c10d.ProcessGroupGloo)
        c10d._create_process_group_wrapper = with_gloo(c10d._create_process_group_wrapper)
        c10d.ProcessGroupGloo = type("NoGloo", (), {})
        # Their barrier of files gives up after 10 seconds, which a busy machine can need.
        sync = distributed_test.Barrier.sync
        distributed_test.Barrier.sync = lambda wait_for=None, timeout=None: sync(wait_for, 300)
        super()._run(rank, name, *arguments, **named)


def outcome(name):
    unittest.TestSuite([Upstream(name)]).run(result := unittest.TestResult())
    faults = [text for _, text in result.errors + result.failures]
    return "\n".join(faults) or ("skipped" if result.skipped else "passed")


def test_all_that_run_on_two_ranks_pass(monkeypatch):
    if torch.cuda.device_count() > 0:
        pytest.skip("with a GPU, these tests need one for each rank")
    monkeypatch.setattr(common_utils, "SEED", 1234, raising=False)
    monkeypatch.setattr(common_distributed, "TIMEOUT_DEFAULT", 600)
    names = unittest.defaultTestLoader.getTestCaseNames(Upstream)
    # Most of the time goes on their barrier's naps, so several run at once.
    with ProcessPoolExecutor(AT_ONCE, multiprocessing.get_context("fork")) as pool:
        outcomes = dict(zip(names, pool.map(outcome, names), strict=True))
    faults = [f"{name}: {it}" for name, it in outcomes.items() if it not in ("passed", "skipped")]
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
    assert list(outcomes.values()).count("passed") == EXPECTED_TO_RUN
