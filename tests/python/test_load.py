"""A short run of scripts/load.py, with a script in place of the models."""

import json
import os
import subprocess
import sys

import pytest
from serving import BINARY, ROOT

pytestmark = pytest.mark.offline


def test_mixed_requests_get_their_own_replies_and_outlast_a_kill(tmp_path):
    flags = ["--binary", BINARY, "--scripted", "--requests", "150", "--clients", "8", "--rounds", "0"]
    env = os.environ | {"XDG_CONFIG_HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path)}
    ran = subprocess.run(
        [sys.executable, ROOT / "scripts/load.py", *flags], env=env, capture_output=True, check=False
    )
    assert ran.returncode == 0, ran
    report = json.loads(ran.stdout)
    answered = {f"{kind} 200" for kind in ["cancelled", "served", "echo", "responses", "generate"]}
    assert answered | {"malformed 400"} <= report["load"]["outcomes"].keys()
    assert report["load"]["reloads"] > 0
    assert report["killed"]["answered"] > 40 and report["killed"]["lost"] == 0
