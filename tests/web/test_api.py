import base64
import csv
import json
import time
import uuid

import jsonschema
import pytest

from stocktake.times import DAY
from stocktake.web.server import VIEWS
from tests.support.records import package, publish, record, settle
from tests.web.visiting import HOSTILE


@pytest.fixture(scope="module")
def fleet(site):
    """Two tenants that use the same agent ids. Everything of the second holds the word `secret`."""
    ours, theirs = (f"{name}-{uuid.uuid4().hex[:8]}" for name in ("ours", "secret"))
    now, records = time.time_ns(), []
    for tenant, version in ((ours, "3.0.9-1"), (theirs, "3.0.1-secret")):
        for number in range(5):
            first = [package("openssl", "3.0.1-1"), package("kernel", "1"), package("kernel", "2")]
            second = [package("openssl", version), package("kernel", "3"), package("kernel", "4")]
            records += [
                record(tenant, f"h-{number}", first, at=now - 2 * DAY),
                record(tenant, f"h-{number}", second, at=now - DAY),
            ]
        records += [record(tenant, f"bad-{version}", [], record_id="bad")] * 3
    publish(site.stack, [*records, record(theirs, "secret-1", []), ("secret-2", b"{ of no tenant")])
    settle(site.stack)
    for tenant in (ours, theirs):
        site.stack.run("registry", "record", "--tenant", tenant)
    return ours, theirs, site.token(ours)


def questions(site, fleet):
    ours, _, token = fleet
    asset = site.api("/registry", token)["items"][0]["asset_id"]
    needed = {"find": {"name": "*"}, "chain": {"tenant": ours, "asset": asset}}
    return [(view, view.api_path.format(agent="h-0")[7:], needed.get(view.name, {})) for view in VIEWS]


def test_a_tenant_sees_nothing_of_another(site, fleet):
    ours, theirs, token = fleet

    for view, path, query in questions(site, fleet):
        for form in ("", "json", "csv"):
            response = site.get(view.path.format(agent="h-0"), token, format=form, **query)
            assert response.status == 200 and "secret" not in response.text, view.name
        assert site.get(f"/api/v1{path}", token, **query | {"tenant": theirs}).status == 404

    other, none = (site.get(f"/api/v1/assets/{agent}", token) for agent in ("secret-1", "nobody"))
    assert (
        (other.status, other.text) == (none.status, none.text) == (404, '{"error": "there is no such asset"}')
    )
    refused = site.api("/quarantine", token)["items"]
    assert [(row["tenant_id"], row["partition"], row["offset"]) for row in refused] == [
        (ours, None, None)
    ] * 3
    assert site.api("/status", token)["items"][0] == {
        "worker": "inventory",
        "state": "running",
        "quarantined": 3,
    }


def test_a_token_for_all_tenants_sees_the_rest(site, fleet):
    token = site.token()

    assert "secret-2" in site.get("/api/v1/quarantine", token, format="csv").text
    assert site.api("/status", token)["items"][0]["members"] >= 1
    assert site.get("/api/v1/assets/h-0", token).status == 400
    assert site.api("/assets/h-0", token, tenant=fleet[1])["asset"]["tenant_id"] == fleet[1]


def _timeless(rows):
    return [row | dict.fromkeys(("scan_age", "heard")) for row in rows]


def test_every_view_pages_without_loss_and_fits_its_description(site, fleet):
    token, paths = fleet[2], site.api("/openapi.json", None)["paths"]

    for view, path, query in questions(site, fleet):
        whole = site.api(path, token, limit=10_000, **query)
        content = paths[view.api_path]["get"]["responses"]["200"]["content"]
        jsonschema.validate(whole, content["application/json"]["schema"])
        rows = _timeless(whole["items"])
        assert rows, view.name
        paged, after = [], ""
        while after is not None:
            page = site.api(path, token, limit=len(rows) // 4 + 1, after=after, **query)
            paged, after = paged + page["items"], page["next"]
        assert _timeless(paged) == rows
        lines = site.get(f"/api/v1{path}", token, format="csv", limit=1, **query).text.splitlines()
        assert len(lines) == len(rows) + 1


def test_a_cursor_holds_no_command_line(site, tenant):
    line = f"java --password=hunter2 {'x' * 8000}"
    running = [{"pid": pid, "name": "java", "command_line": line} for pid in (1, 2)]
    publish(site.stack, [record(tenant, "a", running, kind="process")])
    settle(site.stack)
    query = {"token": site.token(tenant), "name": "java", "kind": "process", "limit": 1}

    first = site.api("/find", **query)
    second = site.api("/find", after=first["next"], **query)

    assert len(first["next"]) < 300 and {page["items"][0]["pid"] for page in (first, second)} == {1, 2}


def test_a_row_that_arrives_between_pages_shifts_nothing(site, tenant):
    token = site.token(tenant)
    publish(site.stack, [record(tenant, agent, []) for agent in "bcde"])
    settle(site.stack)
    first = site.api("/assets", token, limit=2)

    publish(site.stack, [record(tenant, "a", [])])
    settle(site.stack)

    second = site.api("/assets", token, limit=2, after=first["next"])
    assert [row["agent_id"] for row in first["items"] + second["items"]] == list("bcde")


def test_answers_are_those_of_the_command_line(site, fleet):
    ours, _, token = fleet

    found = site.api("/find", token, name="openssl", range="<3.0.11")
    assert found["items"] == site.stack.json("find", "openssl", "<3.0.11", "--tenant", ours)
    assert (found["coverage"]["found"], found["coverage"]["managers"]) == (5, {"dpkg": 5})
    assert len(site.api("/find", token, name="openssl", range="<3.0.2", show="missing")["items"]) == 5
    past = site.api("/assets/h-0", token, at="36h", q="openssl")["items"]
    assert [row["version"] for row in past] == ["3.0.1-1"]
    changes = site.api("/changes", token, agent="h-1", q="openssl")["items"]
    assert [(row["before"], row["after"]) for row in changes] == [("3.0.1-1", "3.0.9-1")]


def test_csv_holds_no_formula(site, hostile):
    [row] = csv.DictReader(site.get("/assets/evil-1", site.token(hostile), format="csv").text.splitlines())

    assert row["name"] == f"'{HOSTILE[:-1]}\\u202e"


def test_bad_parameters_are_named_and_never_crash(site, fleet):
    token = fleet[2]
    cursors = [base64.urlsafe_b64encode(json.dumps(key).encode()) for key in ([{}], ["\ud800", "\0"], [])]

    for query in ({"nmae": "a"}, {"range": "newer"}, {"limit": 0}, {"after": "x"}, {"seen_within": "7"}):
        response = site.get("/api/v1/find", token, name="a", **query)
        assert response.status == 400 and next(iter(query)) in response.text
    for view, _, query in questions(site, fleet):
        for parameter in view.parameters:
            for text in cursors if parameter.name == "after" else (HOSTILE + "\\%(a)s${g}", "999999999w"):
                response = site.get(view.path.format(agent="h-0"), token, **query | {parameter.name: text})
                assert response.status in (200, 400, 404), (view.name, parameter.name, text)
                assert "<img src=x" not in response.text
