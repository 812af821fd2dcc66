"""The user's copy of the notebooks."""

import pytest

from rocmlab.lab import workspace

pytestmark = pytest.mark.quick


def test_an_upgrade_renews_only_the_notebooks_that_the_user_left_alone(tmp_path, monkeypatch):
    shipped, copy = tmp_path / "shipped", tmp_path / "copy"
    shipped.mkdir()
    monkeypatch.setattr(workspace, "NOTEBOOKS", shipped)

    def release(text):
        for name in "ab":
            (shipped / f"{name}.ipynb").write_text(text)
        return workspace.copy_notebooks(copy)

    assert release("first") == []
    (copy / "a.ipynb").write_text("mine")
    assert release("second") == ["a.ipynb"]
    assert [(copy / f"{name}.ipynb").read_text() for name in "ab"] == ["mine", "second"]
