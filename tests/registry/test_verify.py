import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stocktake.bundles import BundleRefusedError, verify
from stocktake.registry.canonical import write
from stocktake.registry.parse import parse
from stocktake.registry.shortcut import parse_canonical
from stocktake.registry.verify import verify_parsed
from tests.registry.making import CASES, VECTORS, bundle, chain, event, hashed_as_written

STEPS = [step for case in CASES for step in case["steps"]]
TEXT = st.text(st.sampled_from('ab"\\+<\n\x00\x1f\x7fé\uff5e\U0001f600{['), max_size=4)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


def exactly(data):
    return verify_parsed(parse(data))


def outcome(verifier, data):
    try:
        return verifier(data)
    except BundleRefusedError:
        return None


def refusal(data, **options):
    with pytest.raises(BundleRefusedError) as caught:
        verify(data, **options)
    return caught.value


@pytest.mark.parametrize("step", STEPS, ids=lambda step: step["file"])
def test_each_vector_has_its_stated_outcome_with_and_without_the_shortcut(step):
    data = (VECTORS / step["file"]).read_bytes()
    for verifier in (verify, exactly):
        if step["outcome"] == "refused" and step["step"] <= 6:
            with pytest.raises(BundleRefusedError) as caught:
                verifier(data)
            assert (caught.value.step, caught.value.reason) == (step["step"], step["code"].replace("-", "_"))
        else:
            assert verifier(data).dialect == step.get("dialect", "default")


@given(payload=st.dictionaries(TEXT, VALUES, max_size=4), data=st.data())
def test_the_shortcut_agrees_with_the_exact_parser_on_payloads_hashed_as_written(payload, data):
    spelled = data.draw(
        st.sampled_from([write(payload), json.dumps(payload, separators=(",", ":")).encode()])
    )
    cut = data.draw(st.integers(0, len(spelled)))
    insert = data.draw(
        st.sampled_from([b"", b"", b" ", b'"a":1,', b"-", b".0", b"E+2", b"\\u0061", b"\\uD83D"])
    )
    file = hashed_as_written(spelled[:cut] + insert + spelled[cut:])

    assert outcome(verify, file) == outcome(exactly, file)


def test_what_we_write_takes_the_shortcut():
    packages = [{"name": f"g++{number}", "note": '"é" \U0001f600'} for number in range(100)]
    assert parse_canonical(bundle(chain("t", "a", 600) + chain("t", "b", 2, packages=packages)))


@pytest.mark.parametrize("openings", ["[", "{", "[{"])
@pytest.mark.parametrize(("depth", "is_valid"), [(61, True), (62, False), (5000, False)])
def test_nesting_stops_at_64_levels(depth, is_valid, openings):
    levels = ["{", *(openings * depth)[: depth - 1]]
    opened = "".join('{"a":' if level == "{" else "[" for level in levels)
    closed = "".join("}" if level == "{" else "]" for level in reversed(levels))
    data = hashed_as_written(f"{opened}0{closed}".encode())
    assert (outcome(verify, data) is not None) == is_valid


def test_a_refusal_names_the_place_and_never_the_value():
    data = hashed_as_written(b'{"b":"hunter2","a":1}')
    repeated = hashed_as_written(b'{"hunter2":1,"hunter2":2}')

    assert refusal((VECTORS / "bad-payload-hash.1.json").read_bytes()).where.endswith("].payload_hash")
    assert refusal(repeated).where == "events[0].payload"
    assert "hunter2" not in f"{refusal(data)} {refusal(repeated)}"


@pytest.mark.parametrize("data", [b"", b"[]", b"null", b"\xff", b'{"a":NaN}', b'{"bundle_hash":"'])
def test_what_is_no_bundle_is_refused_at_step_1(data):
    assert refusal(data).step == 1


def test_a_bundle_over_the_limit_is_refused_unread():
    assert refusal(bundle([event("t", "a")]), max_bytes=100).reason == "too_large"


def test_the_command_verifies_without_loading_a_driver_and_names_the_bad_file():
    files = [VECTORS / "genesis.1.json", VECTORS / "bad-event-id.1.json"]
    command = [sys.executable, "-X", "importtime", "-m", "stocktake", "bundle", "verify", "--format", "json"]

    done = subprocess.run([*command, *files], capture_output=True, text=True)

    assert done.returncode == 1
    assert [row["file"] for row in json.loads(done.stdout)] == [str(files[0])]
    assert "bad-event-id.1.json: refused: events[" in done.stderr
    assert not {"asyncpg", "faust", "aiokafka", "clickhouse_driver"} & set(done.stderr.split())


def test_a_bundle_of_too_many_values_is_refused_before_it_is_parsed(monkeypatch):
    monkeypatch.setattr("stocktake.registry.parse._MAX_VALUES", 100)
    with pytest.raises(BundleRefusedError) as refusal:
        verify(b"[%b]" % (b"0," * 100))
    assert refusal.value.reason == "too_large"
