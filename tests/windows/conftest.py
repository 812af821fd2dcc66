import os
from pathlib import Path

import pytest
from filelock import FileLock

from tests.windows.wine import CHECKOUT, EMBEDDED, Windows, clone


@pytest.fixture(scope="session")
def installed():
    folder = os.environ.get("ROCMLAB_TEST_WINDOWS")
    return Path(folder or pytest.skip("ROCMLAB_TEST_WINDOWS is not set; .ci/windows installs what it names"))


@pytest.fixture
def windows(installed, tmp_path, tmp_path_factory):
    """Where the owner of ComfyUI portable has run start.py once. Both xdist workers share that .venv."""
    shared = tmp_path_factory.getbasetemp()
    shared = shared.parent if "PYTEST_XDIST_WORKER" in os.environ else shared
    checkout = shared.joinpath(*CHECKOUT.parts[1:])  # start.py follows the link, and must still find accents
    with Windows(installed, tmp_path / "wine").running() as machine:
        machine.path(CHECKOUT).symlink_to(checkout)
        with FileLock(shared / "windows.lock"):
            if not (shared / "windows-started").exists():
                clone(checkout)
                machine.run(EMBEDDED, CHECKOUT / "start.py", "--help")
                (shared / "windows-started").touch()
        yield machine
