"""Installed from a wheel or from a git URL, the package runs outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]

SCRIPT = """
import sys
import affinec
from affinec.cli import main
from affinec.engines.cuda.compile import kernel_source
from affinec.files.resources import data_path
assert affinec.__file__.startswith(sys.argv[1]), affinec.__file__
assert kernel_source() and str(data_path("runtime", "")).startswith(sys.argv[1])
print(affinec.__version__)
main(sys.argv[2:])
"""


@pytest.fixture
def project(tmp_path):
    copy = tmp_path / "project"
    for folder in ("affinec", "grammar", "runtime"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


def run_installed(requirement, folder, *arguments):
    site = folder / "site"
    subprocess.run([*PIP, "install", *OFFLINE, "--no-compile", "--target", site, requirement], check=True)
    shutil.rmtree(folder / "project")
    assert (site / "bin" / "affinec").exists()
    command = [sys.executable, "-c", SCRIPT, site, *arguments]
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PYTHONPATH": str(site)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_wheel_built_without_git_has_the_fallback_version(project, tmp_path):
    subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, project], check=True)
    shutil.copy(ROOT / "tests" / "cases" / "grouped_qkv.shard", tmp_path / "s.shard")
    out = run_installed(next(tmp_path.glob("*.whl")), tmp_path, "run", "s.shard", "--local", "--verify")
    assert out.startswith("0.1.0\n") and "verified" in out


def test_a_git_url_has_the_version_of_its_tag(project, tmp_path):
    for words in ("init --quiet", "add .", "commit --quiet -m release", "tag v3.4.5"):
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run([*git, *words.split()], cwd=project, check=True)
    shutil.copy(ROOT / "examples" / "llama_405b.shard", tmp_path / "s.shard")
    assert run_installed(f"git+file://{project}", tmp_path, "check", "s.shard").startswith("3.4.5\nok")
