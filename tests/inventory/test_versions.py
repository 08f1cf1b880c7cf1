import itertools

import pytest

from stocktake.errors import InputError
from stocktake.inventory.versions import Range, sort_key

RISING = {
    "dpkg": "1.0~rc1-1 1.0-1~deb12u2 1.0-1 1.0-1+b1 1.0-2 1.0-10 1.0a-1 1.0+dfsg-1 1.10-1 1:0.1-1",
    "rpm": "1.0~rc1-1 1.0-1.el9 1.0-1.el9_2 1.0-10.el9 1.0^git1-1 1.0a-1 1.0.1-1 1.10-1 1:0.1-1",
    "apk": "1.02-r0 1.1_alpha2-r0 1.1_rc1-r0 1.1-r2 1.1-r10 1.1_p1-r0 1.1a-r0 1.1p2-r0 1.1p10-r0 1.1.0-r0",
    "alpm": "1.0rc1-1 1.0-1 1.0-2 1.0-10 1.0.1-1 1.10-1 1:0.1-1",
    "portage": "1.0_alpha1 1.0_rc1 1.0 1.0-r2 1.0-r10 1.0_p1 1.0a 1.0.1 1.10",
    "pypi": "1.0.dev1 1.0a1 1.0rc1 1.0 1.0.post1 1.2 1.10 1!0.1",
    "npm": "1.0.0-alpha 1.0.0-alpha.2 1.0.0-alpha.10 1.0.0-rc.1 1.0.0 1.2.0 1.10.0",
    "golang": "v0.0.0-20230101000000-abcdef v0.1.0 go1.21 v2.0.0+incompatible",
    "maven": "2.0-alpha1 2.0-beta9 2.0-rc1 2.0-SNAPSHOT 2.0 2.0-sp1 2.0.1 2.17.1",
    "gem": "1.0.a 1.0.rc1 1.0 1.0.0.1 1.10",
    "programs": "1 1.2 1.2.0.1 1.10 10",
}


@pytest.mark.parametrize("manager", RISING)
def test_each_manager_has_its_own_order(manager):
    versions = RISING[manager].split()

    for lower, higher in itertools.combinations(versions, 2):
        assert sort_key(lower, manager) < sort_key(higher, manager)
        assert Range.parse(f"<{higher}").contains(lower, manager) is True
        assert Range.parse(f">={higher}").contains(lower, manager) is False


@pytest.mark.parametrize(
    ("text", "version", "manager", "expected"),
    [
        ("<3.0.11-1~deb12u2", "3.0.11-1~deb12u1", "apt", True),
        ("<3.0.11-1~deb12u2", "3.0.11-1", "dpkg", False),
        ("<3.0.11", "1:3.0.7-27.el9", "dnf", True),
        ("<0:3.0.11", "1:3.0.7-27.el9", "rpm", False),
        ("<3.0.11", "1:3.0.7", "", True),
        ("<=3.0.7", "3.0.7-1", "dpkg", True),
        ("3.0.7", "3.0.7-r2", "apk", True),
        ("=3.0.7-r1", "3.0.7-r2", "apk", False),
        ("<=2.1.0", "2.1.0+cpu", "pypi", True),
        (">= 2.0, < 2.17.1", "2.14.1", "maven", True),
        (">=2.0 <2.17.1", "2.17.1", "maven", False),
        ("!=1.0", "1.0.0", "pypi", False),
        ("<2", "1.9 (x64)", "programs", True),
        ("<2", "2.0-beta", "programs", None),
        ("<3.0.11-1~deb12u2", "3.0.11", "pypi", None),
        (">=2,<3.0-1~x", "1.0", "pypi", False),
    ],
)
def test_contains(text, version, manager, expected):
    assert Range.parse(text).contains(version, manager) is expected


@pytest.mark.parametrize("manager", RISING)
@pytest.mark.parametrize("version", ["", "unknown", "(devel)", "é"])
def test_what_is_no_version_is_neither_inside_nor_outside_and_sorts_first(manager, version):
    assert Range.parse(">=1,<2").contains(version, manager) is None
    assert sort_key(version, manager) < sort_key("0", manager)


@pytest.mark.parametrize(
    "text", ["", "<", "^1.2", "~>1.2", "1.*", "1.x", "=<1", "1.0,2.0", "<1 || >2", "<abc"]
)
def test_an_unreadable_range_is_refused_with_an_example(text):
    with pytest.raises(InputError, match=r"such as '>=2\.0,<2\.17\.1'"):
        Range.parse(text)


@pytest.mark.parametrize("manager", ["", "maven"])
def test_a_commit_hash_is_never_passed_as_safe(manager):
    assert Range.parse("<2.17").contains("5e3a9f1", manager) is None


@pytest.mark.parametrize(
    ("version", "expected"), [("3.1.4-r5", False), ("3.0.8-r0", True), ("3.0.11-r0", None)]
)
def test_another_managers_bound_is_judged_by_its_numbers_where_they_differ(version, expected):
    assert Range.parse("<3.0.11-1~deb12u2").contains(version, "apk") is expected
