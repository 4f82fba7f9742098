"""Tests against real SGLang. `make test-sglang` installs it and runs this folder."""
