import json
import subprocess
import sys
import time

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from stocktake.cli.options import KIND
from stocktake.errors import RefusedError
from stocktake.inventory import wire
from stocktake.inventory.compose import compose, tidy_item
from stocktake.inventory.fold import Folder
from stocktake.inventory.json_schema import record_schema
from stocktake.inventory.kinds import KINDS, LARGEST, LIST_TYPES, PACKAGE, Type
from stocktake.inventory.protos import RECORD, message_class
from stocktake.inventory.record import Origin, is_address
from stocktake.resources import SCHEMAS
from stocktake.streams.sink import Message
from stocktake.times import MINUTE, format_time, parse_time
from tests.support.records import as_json, as_protobuf, package, record

ENCODINGS = pytest.mark.parametrize("encode", [as_json, as_protobuf])
FIELDS = [(kind, field) for kind in KINDS.values() for field in kind.fields]


def fold(*values, received_at=None):
    received_at = received_at or time.time_ns()
    return Folder().fold(
        [Message(0, n, received_at, None, value, (), received_at) for n, value in enumerate(values)]
    )[0]


def rows(value):
    [accepted] = fold(value)
    assert not isinstance(accepted, RefusedError), accepted
    content = accepted.content
    entries = content.entries.table.take(content.rows).to_pylist()
    return [
        entry | {"time": int(at), "shares_id": bool(shares)}
        for entry, at, shares in zip(entries, content.times, content.shares_id, strict=True)
    ]


def refusal(value):
    [outcome] = fold(value)
    assert isinstance(outcome, RefusedError)
    return outcome.reason, outcome.where


def one(kind, **fields):
    return record("t", "a", [fields if kind == "hardware" else {"name": "x"} | fields], kind=kind)


@ENCODINGS
@pytest.mark.parametrize(
    ("value", "digest"),
    [
        (one("operating_system"), "cd2662154e6d76b2b2b92e70c0cac3ccf534f9b74eb5b89819ec509083d00a50"),
        (
            one("package", **package("curl")),
            "a232cc002c99c96b02cdad3672325f0a1d273eafea3b0f62ec289103d37ce1d7",
        ),
        (
            one("package", name="kernel-core", architecture="x86_64", manager="rpm", version="5"),
            "a9e24e281bc79997df13e62c1691392ab7c4c664712fe56eb46c52ecd4cf267d",
        ),
        (one("service", name="sshd"), "5af9aeb67bad8e4f89fabdacd91535c0b0025a40e9b383ac4f0e5163f251418e"),
        (one("user", uid="0"), "458b3db87d1aea56f6ad96610eebfead8ea6dad6770b8367989116522298c293"),
        (one("user", name="deploy"), "bb387338218bee71a98acf816aba58ba9cd1badda9de60dca95975c2f7c2136c"),
        (
            one("process", pid=4021, started_at="2023-11-14T22:13:20Z"),
            "53095df8d6f221863bd1a2a72e3be63840daa61c43ca46562e8ae2e993bb1b4a",
        ),
    ],
)
def test_item_ids_are_the_specifications(value, digest, encode):
    assert [row["item_id"].hex() for row in rows(encode(value))] == [digest]


@ENCODINGS
def test_a_process_started_at_the_epoch_is_not_one_with_no_start(encode):
    items = [{"name": "x", "pid": 1}, {"name": "x", "pid": 1, "started_at": "1970-01-01T00:00:00Z"}]
    assert len({row["item_id"] for row in rows(encode(record("t", "a", items, kind="process")))}) == 2


def values_of(field):
    text = st.text("ab\0é😀", min_size=field.required, max_size=2)
    return {
        Type.TEXT: text,
        Type.UINT32: st.sampled_from([0, 1, 2**32 - 1]),
        Type.UINT64: st.sampled_from([0, 1, 2**64 - 1]),
        Type.TIME: st.integers(-(10**18), 2 * 10**18).map(format_time),
        Type.ENUM: st.sampled_from(field.choices or [""]),
        Type.TEXT_LIST: st.lists(st.text("ab", min_size=1, max_size=2), max_size=2),
        Type.ADDRESS_LIST: st.lists(st.sampled_from(["10.0.0.1/8", "::1", "fe80::1%eth0"]), max_size=2),
    }[field.type]


@st.composite
def records(draw):
    kind = draw(st.sampled_from(list(KINDS.values())))
    item = st.fixed_dictionaries(
        {field.name: values_of(field) for field in kind.fields if field.required},
        optional={field.name: values_of(field) for field in kind.fields if not field.required},
    )
    return record("t", "a", draw(st.lists(item, max_size=min(kind.max_items, 6))), kind=kind.name, at=10**18)


@given(records(), st.randoms())
def test_rows_depend_on_neither_the_encoding_nor_the_order_of_items(value, random):
    shuffled = value | {"items": random.sample(value["items"], len(value["items"]))}
    assert rows(as_json(value)) == rows(as_protobuf(shuffled))


@given(st.lists(records(), max_size=6))
def test_a_record_decodes_the_same_among_others_as_alone(values):
    together = fold(*map(as_protobuf, values))
    alone = [fold(as_protobuf(value))[0] for value in values]
    assert [each.content.entries.table.take(each.content.rows).to_pylist() for each in together] == [
        each.content.entries.table.take(each.content.rows).to_pylist() for each in alone
    ]


@ENCODINGS
def test_versions_keep_their_rows_and_duplicates_fill_each_other_in(encode):
    items = [
        package("k", "1", vendor="v"),
        package("k", "2"),
        package("k", "1", source="s"),
        package("z"),
        package("z"),
    ]
    found = {
        (r["name"], r["version"], r["vendor"], r["source"], r["shares_id"])
        for r in rows(encode(record("t", "a", items)))
    }
    assert found == {("k", "1", "v", "s", True), ("k", "2", "", "", True), ("z", "1", "", "", False)}


@ENCODINGS
@pytest.mark.parametrize(("kind", "field"), [(k.name, f) for k, f in FIELDS if f.type is Type.TEXT])
def test_text_limits_count_bytes(kind, field, encode):
    fitting = "é" * (field.max_bytes // 2)
    assert rows(encode(one(kind, **{field.name: fitting})))[0][field.name] == fitting
    place = f"items[0].{kind}.{field.name}"
    assert refusal(encode(one(kind, **{field.name: fitting + "x"}))) == ("contract_violation", place)


@ENCODINGS
@pytest.mark.parametrize(
    ("value", "where"),
    [
        (one("package") | {"record_id": "short"}, "record_id"),
        (one("package") | {"record_id": "scan-0001\n"}, "record_id"),
        (one("package") | {"schema_version": 2}, "schema_version"),
        (one("package") | {"origin": {"agent_id": "a:b"}}, "origin.agent_id"),
        (one("package") | {"origin": {"agent_id": "a"}}, "origin.tenant_id"),
        (
            one("package") | {"origin": {"agent_id": "a", "tenant_id": "t", "host": {"ip": "1"}}},
            "origin.host.ip",
        ),
        (one("package") | {"collection": {}}, "collection.collector"),
        (record("t", "a", [], mode="delta"), "items"),
        (record("t", "a", [{"name": "x"}] * 2, kind="kernel"), "items"),
        (record("t", "a", [{"name": "x"}] * 10_001), "items"),
        (record("t", "a", [package("a"), package("b", "9" * 200), package("")]), "items[1].package.version"),
        (one("user", groups=["a", ""]), "items[0].user.groups[1]"),
        (one("user", groups=["a"] * 257), "items[0].user.groups"),
        (one("network_interface", addresses=["::1", "::1/129"]), "items[0].network_interface.addresses[1]"),
    ],
)
def test_the_first_broken_rule_is_named(value, where, encode):
    assert refusal(encode(value)) == ("contract_violation", where)


@pytest.mark.parametrize(
    ("value", "where"),
    [
        (one("package", verison="1"), "items[0].verison"),
        (one("package") | {"itmes": []}, "itmes"),
        ({key: value for key, value in one("package").items() if key != "items"}, "items"),
        (one("package", version=1), "items[0].version"),
        (one("package", size_bytes=2**64), "items[0].package.size_bytes"),
        (one("package", size_bytes=-1), "items[0].size_bytes"),
        (one("package", installed_at="2027-02-30T00:00:00Z"), "items[0].package.installed_at"),
        (one("service", state="RUNNING"), "items[0].state"),
        (one("package") | {"collected_at": "2027-01-02T10:00:00"}, "collected_at"),
        (one("package") | {"kind": "packages"}, "kind"),
    ],
)
def test_a_typo_in_json_is_refused_by_place(value, where):
    assert refusal(as_json(value)) == ("contract_violation", where)


@ENCODINGS
@pytest.mark.parametrize(
    "at", ["0001-01-01T00:00:00Z", "2262-04-11T23:47:16.000000001Z", "9999-01-01T00:00:00Z"]
)
def test_a_time_that_the_table_cannot_hold_is_refused_and_not_clamped(at, encode):
    assert refusal(encode(one("package", installed_at=at))) == ("unstorable", "items[0].package.installed_at")


@ENCODINGS
def test_the_future_is_judged_by_the_brokers_clock(encode):
    values = [encode(record("t", "a", [], at=10**18 + 5 * MINUTE + extra)) for extra in (0, 1)]
    on_time, late = fold(*values, received_at=10**18)
    assert on_time.collected_at == 10**18 + 5 * MINUTE
    assert late.reason == "future"


def test_an_empty_delta_is_refused_even_after_an_equal_snapshot():
    outcomes = fold(*(as_json(record("t", "a", [], mode=mode)) for mode in ("snapshot", "delta", "snapshot")))
    assert [isinstance(each, RefusedError) for each in outcomes] == [False, True, False]


def test_bad_protobuf_costs_only_its_own_record():
    good = as_protobuf(record("t", "a", [package("curl")]))
    other_kind = good + message_class(RECORD)(items=[{"user": {"name": "x"}}]).SerializeToString()
    unknown_state = (
        as_protobuf(one("service"))
        + message_class(RECORD)(items=[{"service": {"name": "y", "state": 9}}]).SerializeToString()
    )
    outcomes = fold(good.replace(b"curl", b"cu\xffl"), good, other_kind, good[:-3], None, unknown_state)
    assert [getattr(each, "where", "stored") for each in outcomes] == [
        "items", "stored", "items[1]", "", "", "items[1].service.state"
    ]  # fmt: skip


@given(records(), st.sampled_from([as_json, as_protobuf]), st.data())
def test_damage_is_refused_or_stored_and_never_stops_its_neighbour(value, encode, data):
    good = encode(value)
    at = data.draw(st.integers(0, len(good) - 1))
    damaged = good[:at] + data.draw(st.binary(max_size=3)) + good[at + 1 :]
    assert fold(damaged, good)[1].content.listed == len(value["items"])


@pytest.mark.parametrize(
    "text", ["10.0.0.5/255.255.255.0", "10.0.0.5/024", "fe80::1%eth0/64", "10.0.0.05", "1.2.3.4/"]
)
def test_addresses_follow_go(text):
    assert not is_address(text, allow_prefix=True)


@ENCODINGS
def test_a_record_survives_encoding(encode):
    stamp = {"reception": {"ingest_time": "2027-01-02T10:00:00.5Z", "gateway": "g", "batch_id": "b"}}
    decoded = wire.decode(encode(one("package") | stamp))
    assert wire.decode(wire.encode(decoded)) == decoded
    assert decoded.reception.ingest_time == parse_time("2027-01-02T11:00:00.500+01:00")


def test_untidy_values_are_cut_or_dropped_but_an_identity_never_is():
    found = {
        "name": "a",
        "vendor": "é" * 200,
        "version": "9" * 200,
        "size_bytes": -1,
        "installed_at": -(10**20),
    }
    assert tidy_item(PACKAGE, found) == {"name": "a", "vendor": "é" * 128}
    with pytest.raises(RefusedError, match="name"):
        tidy_item(PACKAGE, {"name": "a" * 257})


def test_a_large_scan_becomes_deltas_and_one_snapshot_with_each_id_in_one_part():
    items = [package(f"p{number % 7001}", str(number)) for number in range(21_003)]
    parts = compose(PACKAGE, items, origin=Origin("t", "a"), collected_at=10**18, collector="c")
    assert [part.mode for part in parts] == ["delta", "delta", "snapshot"]
    names = [{row["name"] for row in rows(wire.encode(part))} for part in parts]
    assert sum(map(len, names)) == len(set().union(*names)) == 7001


def test_the_proto_files_agree_with_the_kinds():
    bodies = message_class("seagull.inventory.v1.Item").DESCRIPTOR.fields
    assert [(body.name, body.number - 15) for body in bodies] == [(k.name, k.number) for k in KINDS.values()]
    assert list(KIND.choices) == list(KINDS)
    for body, kind in zip(bodies, KINDS.values(), strict=True):
        for number, (declared, field) in enumerate(
            zip(body.message_type.fields, kind.fields, strict=True), 1
        ):
            assert (declared.name, declared.number, declared.is_repeated) == (
                field.name,
                number,
                field.type in LIST_TYPES,
            )
            assert (declared.type in (declared.TYPE_UINT32, declared.TYPE_UINT64)) == (field.type in LARGEST)
            states = [value.name for value in declared.enum_type.values[1:]] if declared.enum_type else []
            assert states == [f"STATE_{choice.upper()}" for choice in field.choices]


def test_generated_schemas_are_up_to_date(tmp_path):
    protos = sorted(map(str, SCHEMAS.glob("seagull/*/v1/*.proto")))
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{SCHEMAS}", "--include_imports"]
    subprocess.run([*protoc, f"-o{tmp_path / 'set'}", *protos], check=True)
    assert (tmp_path / "set").read_bytes() == (SCHEMAS / "descriptors.binpb").read_bytes(), "run make schemas"
    assert json.loads((SCHEMAS / "record.schema.json").read_text()) == record_schema(), "run make schemas"


@given(records())
def test_the_json_schema_takes_what_we_take_and_refuses_a_typo(value):
    validator = jsonschema.Draft202012Validator(record_schema())
    assert validator.is_valid(value)
    assert not validator.is_valid(value | {"items": [{"name": "x", "nmae": "x"}]})


def test_protobuf_that_would_crash_the_column_decoder_is_refused():
    good = as_protobuf(record("t", "a", []))
    endless_name = bytes.fromhex("4a0e92010b0affffffffffffffffff01")
    nested_groups = b"\x92\x01\xc0\x9a\x0c" + b"\x7b" * 200_000
    outcomes = fold(good + endless_name, good + b"\x4a\xc5\x9a\x0c" + nested_groups, good)
    assert [getattr(each, "where", "stored") for each in outcomes] == ["items", "items", "stored"]


def test_a_time_whose_zone_takes_it_before_year_1_is_refused():
    value = one("package") | {"collected_at": "0001-01-01T00:00:00+01:00"}
    assert refusal(as_json(value)) == ("contract_violation", "collected_at")


@ENCODINGS
@given(st.lists(st.integers(-(2**31), 2**33), min_size=1, max_size=5), st.sampled_from([0, 1]))
def test_hosts_with_one_package_keep_their_own_times(encode, seconds, nanos):
    times = [each * 10**9 + nanos for each in seconds]
    values = [
        record("t", f"a{n}", [package("x", installed_at=format_time(at))]) for n, at in enumerate(times)
    ]
    compact = [encode(value).replace(b'": "', b'":"') for value in values]
    assert [each.content.times.tolist() for each in fold(*compact)] == [[at] for at in times]


def test_text_that_ends_like_a_time_stays_text():
    vendor = "B\x06\x08😀\x01"
    [row] = rows(as_protobuf(one("package", vendor=vendor)))
    assert (row["vendor"], row["time"]) == (vendor, 0)


@pytest.mark.parametrize("at", ["3058-10-26T03:46:07Z", "2027-02-30T00:00:00Z", "0000-01-01T00:00:00Z"])
def test_a_bad_time_is_refused_when_read_in_bulk_too(at):
    values = [one("package", installed_at=each) for each in (at, "2027-01-01T00:00:00Z")]
    bad, good = fold(*(as_json(value).replace(b'": "', b'":"') for value in values))
    assert (bad.where, good.content.listed) == ("items[0].package.installed_at", 1)
