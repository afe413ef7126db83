"""Reads the snippets of a page under docs/, so that tests run what the page says."""

import os
import re

from ranks import ROOT, run


def blocks(page, language):
    text = (ROOT / "docs" / page).read_text()
    found = re.findall(rf"^```{language}(?: [^\n]*)?\n(.*?)^```", text, re.M | re.S)
    assert found, f"{page} has no {language} block"
    return found


def commands(page, word):
    """The lines of the page's shell blocks that contain `word`."""
    found = [line for block in blocks(page, "sh") for line in block.splitlines() if word in line]
    assert found, f"{page} has no command with {word}"
    return found


def shell(line, *folders, **variables):
    """Runs a command in the checkout, with `folders` first in `PATH`."""
    path = os.pathsep.join([*map(str, folders), os.environ["PATH"]])
    return run(["bash", "-ec", f'cd "$0"; {line}', ROOT], PATH=path, **variables)
