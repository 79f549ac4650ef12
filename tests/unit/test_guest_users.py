import os

import pytest

from agentenv.guest.failures import Refused
from agentenv.guest.users import Accounts, User, Users

PASSWD = "# comment\nroot:x:0:0::/root:/bin/sh\nbroken:x:²:1::/:\nann:x:1000:100:Ann:/home/ann:/bin/sh\n"
GROUP = "root:x:0:\nusers:x:100:\nwheel:x:10:bob,ann\nstaff:x:50:anna\n"


@pytest.mark.parametrize(
    ("who", "expected"),
    [
        ("ann", ("ann", 1000, 100, {100, 10}, "/home/ann", "/bin/sh")),
        ("1000:staff", ("ann", 1000, 50, {50}, "/home/ann", "/bin/sh")),
        ("7", ("7", 7, 0, {0}, "/", "")),
        ("7:8", ("7", 7, 8, {8}, "/", "")),
    ],
)
def test_a_user_is_found_by_name_or_number(who, expected):
    user = Accounts(PASSWD, GROUP).find(who)
    assert user._replace(groups=set(user.groups)) == expected


@pytest.mark.parametrize("who", ["bob", "broken", "ann:nowhere", "-1", "4294967295", ":"])
def test_anyone_else_is_unauthenticated(who):
    with pytest.raises(Refused) as caught:
        Accounts(PASSWD, GROUP).find(who)
    assert caught.value.code == "unauthenticated"


def test_an_image_without_accounts_has_root_and_may_gain_more(tmp_path):
    os.mkfifo(tmp_path / "group")
    users = Users(str(tmp_path))
    assert users.accounts().find("root").uid == 0
    assert users.accounts() is users.accounts()
    (tmp_path / "passwd").write_text(PASSWD)
    assert users.accounts().user_name(1000) == "ann"
    (tmp_path / "passwd").write_text("app:x:7:7::/:\n")
    assert users.accounts().find("root").uid == 0


@pytest.mark.parametrize(
    ("path", "expected"),
    [("", "/h"), ("~", "/h"), ("~//a/", "/h/a"), ("~a", "/h/~a"), ("../../a", "/a"), ("//a/./b", "/a/b")],
)
def test_paths_start_at_home(path, expected):
    assert User("ann", 1, 1, (), "/h").resolve(path) == expected
