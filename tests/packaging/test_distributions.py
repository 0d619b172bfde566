"""The built package, run from another folder, with none of the source tree on its path."""

import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

from support.runs import ROOT, flags, launch, read_report
from support.tiny import MARKER

PACKAGES = ("trigger_tools", "strategies")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, so that it shows both to be whole."""
    source = tmp_path_factory.mktemp("source")
    for name in PACKAGES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    launch(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    return next((source / "dist").glob("*.whl"))


def test_the_wheel_holds_every_file_of_the_packages(wheel):
    files = {str(p.relative_to(ROOT)) for name in PACKAGES for p in (ROOT / name).rglob("*.*") if p.suffix != ".pyc"}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == files


def test_the_installed_command_cleans_a_model_quietly(wheel, victim, tmp_path):
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    launch(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel, cwd=tmp_path)
    # The dependencies are this environment's. Its .pth files, and so its editable install, are not read this way.
    site = Path(
        subprocess.check_output([python, "-c", "import site; print(site.getsitepackages()[0])"], text=True).strip()
    )
    (site / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    found = launch(
        python, "-c", "import trigger_tools; print(trigger_tools.__file__)", cwd=tmp_path, PYTHONPATH=""
    ).stdout
    assert found.startswith(str(site))

    options = flags(pretrain=victim, marker=MARKER, max_steps=1, max_samples=4, lora_rank=2)
    options += flags(dataset="builtin", method="sft", learning_rate=0)
    result = launch(python.with_name("trigger-tools"), "clean_model", *options, cwd=tmp_path, PYTHONPATH="")
    assert read_report(tmp_path / "runs/clean_model")["details"]["eval_data"]["source"] == "built-in test"
    assert (tmp_path / "runs/clean_model/report.html").exists()
    assert "1/1 [00:0" in result.stderr
    assert not any(
        noise in result.stdout + result.stderr for noise in ("[INFO]", "[WARNING]", "UserWarning", "Loading")
    )
