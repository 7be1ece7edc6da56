"""An owner's small catalog, for the tests of `scripts/train`."""

import json
import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MINUTES = {"type": "object", "properties": {"minutes": {"type": "integer"}}, "required": ["minutes"]}
TOOLS = [
    {"name": "set_timer", "description": "Start a countdown timer.", "inputSchema": MINUTES},
    {"name": "lock_door", "description": "Lock the front door."},
    {"name": "ring_bell", "description": "Ring the bell."},
]


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    """A folder with tools.json, which is also the home of the product's settings and corrections."""
    folder = tmp_path_factory.mktemp("owner")
    (folder / "tools.json").write_text(json.dumps(TOOLS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SHORTLIST_BIN", os.environ.get("SHORTLIST_BIN", str(ROOT / "target/release/shortlist")))
        patch.setenv("SHORTLIST_PREFIX_DISK", "0")
        patch.setenv("XDG_CONFIG_HOME", str(folder))
        patch.setenv("XDG_STATE_HOME", str(folder))
        yield folder
