import json
import os
import subprocess
import sys

import pytest

from tests.check import PACKAGES, ROOT


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a clone")
def test_the_last_commit_installs_whole_from_its_git_url_and_runs_elsewhere(tmp_path, tiny_model):
    site = tmp_path / "site"

    def python(*arguments, **options):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, text=True, **options
        )

    python("-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", site, f"git+{ROOT.as_uri()}")
    committed = subprocess.check_output(["git", "ls-tree", "-r", "--name-only", "HEAD", *PACKAGES], cwd=ROOT, text=True)
    assert [name for name in committed.splitlines() if not (site / "pillion" / name).is_file()] == []
    assert python("-c", "from pillion._ext import segments; print(segments.__file__)").startswith(str(site))
    assert json.loads(python("-m", "pillion.api", "tokenize", tiny_model(), input="Hi")) == [ord("H"), ord("i")]
