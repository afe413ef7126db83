"""Calls and ranges from Python are in the trace."""

import json
import sys

from ranks import run

JOB = """
import ccl_rs, numpy, os

with ccl_rs.init() as comm:
    with ccl_rs.trace_range("épocas"):
        if os.fork() == 0:
            with ccl_rs.trace_range("in a child"):
                pass
            os._exit(0)
        os.wait()
        comm.allreduce(numpy.ones(10, "float32"))
        ccl_rs.trace_range("decorated")(comm.barrier)()
"""


def test_calls_and_ranges(tmp_path):
    ccl = [sys.executable, "-m", "ccl_rs"]
    run([*ccl, "run", "-n", "2", sys.executable, "-c", JOB], CCL_TRACE=tmp_path)
    assert "warning" not in run([*ccl, "trace", tmp_path])
    events = json.loads((tmp_path / "trace.json").read_bytes())["traceEvents"]
    for rank in range(2):
        spans = sorted((it["ts"], it["name"]) for it in events if it["pid"] == rank and it["ph"] == "X")
        assert [name for _, name in spans][:4] == ["épocas", "allreduce", "decorated", "barrier"]
