import re
import subprocess
from pathlib import Path

from tests.support.forks import AGENTFN


def test_version_prints_the_newest_release_of_the_changelog():
    changelog = (Path(__file__).parents[2] / "CHANGELOG.md").read_text()
    release = re.search(r"^## (.*)", changelog, re.MULTILINE)[1]
    assert subprocess.check_output([*AGENTFN, "--version"], text=True) == f"agentfn {release}\n"
