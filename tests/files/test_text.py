"""Text is UTF-8. No other encoding is guessed at, in any kind of file."""

import pytest

import affinec
from affinec.files.model_config import read_config

READERS = {"config": read_config, "spec": affinec.load, "topology": affinec.Topology.load}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_mark_makes_no_difference(tmp_path, encoding):
    (path := tmp_path / "config.json").write_text('{\r\n"name": "é한"}', encoding)
    assert read_config(path) == {"name": "é한"}


@pytest.mark.parametrize("kind", READERS)
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "cp1251", "shift_jis"])
def test_other_encodings_are_refused_with_the_cause(tmp_path, kind, encoding):
    (path := tmp_path / "file").write_bytes('{"name": "é\u0436"}'.encode(encoding, "ignore"))
    cause = "zero bytes, as UTF-16" if encoding.startswith("utf") else "the byte 0x"
    with pytest.raises(affinec.AffinecError, match=f"is not UTF-8: it has {cause}(?s:.*)save it as UTF-8"):
        READERS[kind](path)
