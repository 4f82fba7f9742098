"""Tests against real frameworks. `make test-frameworks` installs those and runs this folder."""

from tests.layouts.presets.conftest import saved, smollm2  # noqa: F401 (fixtures)
