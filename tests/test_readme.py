import re
import shutil
import sys

from tests import readme
from tests.deployed import ROOT, run


def test_its_commands_work(tmp_path):
    # This environment stands in for the one that `make run` would install.
    (tmp_path / ".venv").symlink_to(sys.prefix)
    shutil.copy(ROOT / "Makefile", tmp_path)
    readme.follow(tmp_path, "--old-file=.venv/ready")


def test_its_make_targets_exist():
    targets = re.findall(r"(?:^|`)make ([\w-]+)", readme.TEXT, re.MULTILINE)
    assert {"run", "test"} <= set(targets)
    run("make", "--dry-run", *targets, cwd=ROOT)


def test_it_links_to_every_page_and_to_no_missing_one():
    linked = {ROOT / path for path in re.findall(r"\]\(([^)#]+)", readme.TEXT)}
    assert [path for path in linked if not path.exists()] == []
    assert set(ROOT.glob("docs/**/*.md")) <= linked
