"""The versions that pyproject.toml admits leave out those that are known to fail or were never tried."""

import re
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
ADMITTED = {requirement.name: requirement.specifier for requirement in map(Requirement, PROJECT["dependencies"])}


@pytest.mark.parametrize("version", ["0.15.0", "0.15.3"])
def test_a_typer_whose_help_crashes_is_not_admitted(version):
    assert version not in ADMITTED["typer"]


def test_docs_install_an_extra_from_the_checkout_and_errors_add_it_to_what_is_installed():
    """The name is not ours on PyPI, so it may be used only where affinec is there already."""
    docs, source = [ROOT / "README.md", *ROOT.glob("docs/*.md")], ROOT.glob("affinec/**/*.py")
    for files, project in ((docs, "."), (source, "affinec")):
        texts = [file.read_text() for file in files]
        advice = {found for text in texts for found in re.findall(r"pip install (\S*\[\w+\]['\"]?)", text)}
        assert advice and advice <= {f"'{project}[{extra}]'" for extra in PROJECT["optional-dependencies"]}


def test_lark_is_bounded_and_includes_the_release_that_vllm_pins():
    assert "1.2.2" in ADMITTED["lark"] and "2.0" not in ADMITTED["lark"]
