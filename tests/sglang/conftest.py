"""Tests against real SGLang. `make test-sglang` installs it and runs this folder."""

from tests.layouts.presets.conftest import one_thread  # noqa: F401 (a fixture)
