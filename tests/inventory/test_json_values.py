import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stocktake.sources import json_values as module
from stocktake.sources.json_values import json_values

LAYOUTS = {
    "lines": lambda values: "".join(f"{json.dumps(value)}\n\n" for value in values),
    "indented": lambda values: "\n".join(json.dumps(value, indent=2) for value in values),
    "array": json.dumps,
    "indented array": lambda values: json.dumps(values, indent="\t"),
    "joined files": lambda values: "".join(f"\ufeff{json.dumps(value)}" for value in values),
}


def read(text):
    return [(found.line, found.problem or json.loads(found.text)) for found in json_values(io.StringIO(text))]


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
@given(
    st.lists(
        st.dictionaries(st.text('a{}[]"\n,'), st.lists(st.dictionaries(st.just("k"), st.none())), max_size=2)
    )
)
def test_every_layout_gives_the_same_values_however_it_is_read(layout, values):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "_READ_CHARACTERS", 7)
        assert [value for _, value in read(layout(values))] == values


@pytest.mark.parametrize("bad", ['{"a": [{"b": 1},', '{"a": "cut', "words", '{"a": 1,}', '{"a":' * 5000])
def test_a_bad_line_costs_only_itself(bad):
    first, broken, *rest = read(f'{{"n": 1}}\n{bad}\n{{"n": 3}}\n{{"n": 4}}\n')
    assert [first, *rest] == [(1, {"n": 1}), (3, {"n": 3}), (4, {"n": 4})]
    assert broken[0] == 2
    assert isinstance(broken[1], str)


def test_a_bad_element_of_an_indented_array_costs_only_itself():
    text = json.dumps([{"n": [{"deep": 1}]}, {"n": "oops", "m": [{"deep": 2}]}, {"n": 3}], indent=2)
    found = [value for _, value in read(text.replace('"oops"', "oops"))]
    assert found == [
        {"n": [{"deep": 1}]},
        "is not valid JSON: expecting value at line 10, column 10",
        {"n": 3},
    ]


def test_an_array_that_is_cut_short_is_reported():
    assert read('[{"n": 1},\n') == [
        (1, {"n": 1}),
        (2, "the array is never closed, so the file may be cut short"),
    ]


def test_an_endless_value_is_refused_without_being_kept(monkeypatch):
    monkeypatch.setattr(module, "MAX_VALUE_CHARACTERS", 1 << 20)
    assert read('{"a": "' + "x" * (5 << 20) + '"}\n{"n": 2}\n') == [
        (1, "is longer than 1 MiB"),
        (2, {"n": 2}),
    ]
