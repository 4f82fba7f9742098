import codecs
from dataclasses import replace

import pytest

import affinec
from affinec.ir.topology import BUILT_IN, Copier, Link, topology_from_json, topology_text
from tests.analysis.support import HALVES
from tests.support import halves

DEFAULT = """processes_per_node = 8

[intra_node]
bandwidth = "450 GB/s"
latency = "3 us"

[inter_node]
bandwidth = "50 GB/s"
latency = "10 us"
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        path = tmp_path / "cluster.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return affinec.Topology.load(path)

    return load


@pytest.mark.parametrize(
    "text",
    [
        DEFAULT,
        'processes_per_node\u00a0= "8"',
        '[inter_node]\nlatency = "10us"',
        DEFAULT.replace("\n", "\r\n"),
        codecs.BOM_UTF8 + DEFAULT.encode(),
        ("# caf\u00e9\n" + DEFAULT.replace("us", "\u00b5s")).encode(),
        'inter_node = { bandwidth = "400 Gb/s" }\nintra_node.latency = "3000 ns"',
    ],
)
def test_the_defaults_however_written(load, text):
    assert load(text) == affinec.Topology()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[(text, 50e9) for text in ("400 Gb/s", "50GB/s", "400 Gbps", "400gbps", "400 Gbit/s", "50 GBps", "5e10 B/s")],
        *[(text, 50e9) for text in ("50\u00a0GB/s", " 50 GB / sec ", "0.05 TB/s", "50000 Mbytes/s", ".4 Tb/s")],
        ("2 GiB/s", 2 << 30),
        ("8 kb/s", 1000),
    ],
)
def test_bandwidths(load, text, value):
    assert load(f'[copy]\nbandwidth = "{text}"').copy.bandwidth == pytest.approx(value)


@pytest.mark.parametrize("text", ["3 \u00b5s", "3 \u03bcs", "3us", "3 usec", "0.003 ms", "3e-6 s", "3 microseconds"])
def test_durations(load, text):
    assert load(f'per_run = "{text}"').per_run == pytest.approx(3e-6)


@pytest.mark.parametrize(
    ("old", "new", "line", "words"),
    [
        ('"50 GB/s"', "50e9", 8, "has no unit"),
        ('"50 GB/s"', '"50"', 8, "has no unit"),
        ('"50 GB/s"', "50 GB/s", 8, "not valid TOML"),
        ('"50 GB/s"', '"50 GB"', 8, "unknown unit `GB`"),
        ('"50 GB/s"', '"50 gb/s"', 8, "bits or bytes"),
        ('"50 GB/s"', '"50 GBPS"', 8, "bits or bytes"),
        ('"50 GB/s"', '"1,500 GB/s"', 8, "comma"),
        ('"50 GB/s"', '"0 GB/s"', 8, "is not from"),
        ('"50 GB/s"', '"1e999 GB/s"', 8, "is not from"),
        ('"50 GB/s"', "[1]", 8, "not a number"),
        ('"10 us"', '"-1 us"', 9, "is not from"),
        ('"10 us"', '"10 GB/s"', 9, "unknown unit"),
        ('latency = "10', '# latenzy = 1\nlatenzy = "10', 10, "did you mean `latency`"),
        ('latency = "10 us"', "processes_per_node = 4", 9, "belongs at the top"),
        ('latency = "10 us"', "occupancy = nan", 9, "is not from"),
        ('latency = "10 us"', "shared_memory = 1", 9, "neither true nor false"),
        ('latency = "10 us"', 'bandwidth = "1 GB/s"', 9, "not valid TOML"),
        ("[inter_node]", "[internode]", 7, "did you mean `inter_node`"),
        ("[inter_node]", "[[inter_node]]", 7, "must be a table"),
        ("= 8", "= 0", 1, "is not from 1"),
        ("= 8", "= 8.5", 1, "not a whole number"),
        ("= 8", "= true", 1, "not a whole number"),
    ],
)
def test_a_fault_names_its_line(load, old, new, line, words):
    with pytest.raises(affinec.FormatError) as caught:
        load(DEFAULT.replace(old, new))
    assert f"cluster.toml:{line}:" in str(caught.value)
    assert words in str(caught.value)


@pytest.mark.parametrize(
    "text", ["", "a = " + "[" * 5000, "processes_per_node = " + "9" * 5000, "\x1b[2J = 1", '"\\n" = 1']
)
def test_absurd_files(load, text):
    with pytest.raises(affinec.FormatError) as caught:
        load(text)
    assert "\x1b" not in str(caught.value)


def test_built_in_topologies(load):
    assert affinec.Topology.load("H100") == affinec.compile(affinec.parse(halves())).topology
    assert affinec.Topology.load("a100").inter_node.bandwidth == 24e9
    for topology in BUILT_IN.values():
        assert load(topology_text(topology)) == topology
    with pytest.raises(affinec.FormatError, match="h100, h200, a100, b200, gb200-nvl72"):
        affinec.Topology.load("h1000")


@pytest.mark.parametrize("make", [lambda: Link(0, 1), lambda: Link("1", 1), lambda: affinec.Topology(0)])
def test_values_from_python_are_checked(make):
    with pytest.raises(affinec.AffinecError, match="must be"):
        make()


def test_a_program_keeps_its_topology(tmp_path):
    topology = affinec.Topology(3, Link(1e9, 1e-6, 2e-6, 0.5, True), copy=Copier(5e9, 1e-8, 1e-9), per_run=1e-4)
    topology = replace(topology, peer_bandwidth=2e9)
    affinec.compile(affinec.parse(HALVES), topology=topology).save(tmp_path / "p.aprog")
    assert affinec.Program.load(tmp_path / "p.aprog").topology == topology


def test_stored_topologies_may_lack_fields():
    stored = {"processes_per_node": 4, "intra_node": {"bandwidth": 1e9, "latency": 1e-6}}
    assert topology_from_json(stored) == affinec.Topology(4, Link(1e9, 1e-6))
