"""The library's lines reach `logging`, up to the last one before the program ends."""

import sys

from ranks import run

JOB = """
import ccl_rs, logging

logging.basicConfig(format="%(name)s %(levelname)s %(message)s", level=logging.INFO)
assert ccl_rs.use_logging() is ccl_rs.use_logging()
ccl_rs.init().close()
"""


def test_lines_go_to_the_logger_and_not_to_stderr():
    output = run([sys.executable, "-c", JOB], CCL_TIMEOTU=1)
    assert "ccl_rs WARNING CCL_TIMEOTU is not a setting" in output
    assert "ccl_rs INFO rank 0 of 1 has joined" in output
    assert "ccl warning" not in output
