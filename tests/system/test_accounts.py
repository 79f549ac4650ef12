"""Keys, teams, quotas and secrets."""

import re
import stat
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import RateLimitException, Sandbox, Secret, SecretException, SecretNotFoundException
from msgspec import inspect

from agentenv.http.control.app import ROUTES
from tests.running_server import running_server

NO_SPARES = "[pool]\nlow_watermark = 0\nhigh_watermark = 0\n"
VALUE = "a-value-that-must-stay-hidden"
PARAMETER = re.compile(r"<(?:\w+:)?(\w+)>")


@pytest.fixture(scope="module")
def node():
    with running_server(NO_SPARES + "[image.resolver]\nallowed_registries = []\n") as server:
        yield server


class Team:
    def __init__(self, node, name):
        made = node.http.post("/admin/keys", json={"team": name}).raise_for_status().json()
        self.name, self.key, self.key_id, self._node = name, made["key"], made["keyID"], node

    def ask(self, method, path, body=None):
        return self._node.http.request(method, path, json=body, headers={"X-API-Key": self.key})

    def limit(self, **quota):
        self._node.http.put(f"/admin/teams/{self.name}/quota", json=quota).raise_for_status()


@pytest.fixture
def team(node, request):
    return Team(node, re.sub("[^a-z0-9]", "-", request.node.name.lower())[-60:].strip("-"))


# Keys


def test_a_key_works_from_when_it_is_made_until_it_is_revoked_also_across_a_restart(node, team):
    second = Team(node, team.name)
    listed = node.http.get("/admin/keys", params={"team": team.name})
    assert [each["keyID"] for each in listed.json()] == [second.key_id, team.key_id]
    assert team.key not in listed.text
    placeholder = Secret.create("shared", VALUE, randomized_placeholder=True, api_key=team.key).placeholder
    team.limit(sandboxes=7)
    assert node.http.delete(f"/admin/keys/{team.key_id}").status_code == 204
    assert team.ask("GET", "/secrets").status_code == 401
    node.kill()
    node.start()
    assert team.ask("GET", "/secrets").status_code == 401
    assert Secret.get_info("shared", api_key=second.key).placeholder == placeholder
    assert node.http.get(f"/admin/teams/{team.name}/quota").json() == {"sandboxes": 7}
    assert node.http.delete(f"/admin/keys/{team.key_id}").status_code == 404


def test_an_admins_key_makes_keys(node):
    key = node.http.post("/admin/keys", json={"team": "staff", "admin": True}).json()["key"]
    assert node.http.post("/admin/keys", json={"team": "new"}, headers={"X-API-Key": key}).status_code == 201


@pytest.mark.parametrize("name", ["", "Upper", "a/b", "line\n", "x" * 64])
def test_a_bad_team_name_is_refused(node, name):
    reply = node.http.post("/admin/keys", json={"team": name})
    assert (reply.status_code, "lower-case" in reply.text) == (400, True)


# Quotas


def refused(reply):
    return reply.status_code == 429 and "maximum number of concurrent" in reply.json()["message"]


def test_a_quota_holds_for_creates_at_once_forks_and_resumes_and_changes_without_a_restart(node, team):
    team.limit(runningSandboxes=1)
    with ThreadPoolExecutor(4) as threads:
        replies = list(threads.map(lambda _: team.ask("POST", "/sandboxes", {}), range(4)))
    (first,) = (f"/sandboxes/{reply.json()['sandboxID']}" for reply in replies if not refused(reply))
    with pytest.raises(RateLimitException, match="maximum number of concurrent sandboxes"):
        Sandbox.create(api_key=team.key)
    assert team.ask("POST", f"{first}/fork").json()[0]["error"]["code"] == 429
    Sandbox.create().kill()  # Another team's.

    team.ask("POST", f"{first}/pause").raise_for_status()
    team.ask("POST", "/sandboxes", {}).raise_for_status()
    assert refused(team.ask("POST", f"{first}/connect"))
    team.limit(runningMemoryMB=1023)
    assert refused(team.ask("POST", f"{first}/connect"))
    team.limit(sandboxes=2, templates=0)
    assert refused(team.ask("POST", "/sandboxes", {}))
    assert team.ask("POST", f"{first}/connect").status_code == 201
    assert refused(team.ask("POST", f"{first}/snapshots"))
    for each in team.ask("GET", "/v2/sandboxes").json():
        team.ask("DELETE", f"/sandboxes/{each['sandboxID']}")


def test_a_quota_bounds_checkpoints_until_some_are_deleted(team):
    team.limit(checkpointsMB=1)
    with Sandbox.create(api_key=team.key) as sandbox:
        steps = f"/sandboxes/{sandbox.sandbox_id}/steps"
        sandbox.commands.run("head -c 2M /dev/urandom > data")
        taken = team.ask("POST", steps, {}).raise_for_status().json()
        assert refused(team.ask("POST", steps, {}))
        team.ask("DELETE", f"{steps}/{taken['step']}").raise_for_status()
        team.ask("POST", steps, {}).raise_for_status()


@pytest.mark.parametrize("quota", [{"runningSandboxes": -1}, {"running_sandboxes": 1}])
def test_a_quota_that_would_not_hold_is_refused(node, quota):
    assert node.http.put("/admin/teams/some/quota", json=quota).status_code == 400


# Secrets


def test_a_secret_is_made_changed_listed_and_destroyed_and_its_value_never_comes_back(team):
    key = {"api_key": team.key}
    made = Secret.create("My-Token", VALUE, {"owner": "me"}, **key)
    assert (made.name, made.version, Secret.fill(made)) == ("my-token", 1, "${e2b.secrets.my-token}")
    assert Secret.get_info("MY-TOKEN", **key) == Secret.get_info(made.secret_id, **key) == made
    assert Secret.get_info("my-token", include_placeholder=False, **key).placeholder is None
    with pytest.raises(SecretException, match="already exists"):
        Secret.create("my-token", "other", **key)
    changed = Secret.update(made.secret_id, f"{VALUE}-2", **key)
    assert (changed.version, changed.metadata, changed.created_at) == (2, {"owner": "me"}, made.created_at)
    assert Secret.update("my-token", VALUE, {}, **key).metadata == {}

    Secret.create("second", VALUE, **key)
    pages = Secret.list(limit=1, **key)
    assert [pages.next_items()[0].name for _ in range(2)] == ["second", "my-token"]
    assert not pages.has_next
    assert VALUE not in team.ask("GET", "/secrets").text + team.ask("GET", "/secrets/second").text

    assert [Secret.destroy("my-token", **key) for _ in range(2)] == [True, False]
    assert not Secret.exists(made.secret_id, **key)
    with pytest.raises(SecretNotFoundException):
        Secret.update("my-token", VALUE, **key)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"value": f"{VALUE}\r\n"}, "line break"),
        ({"value": f"\ufeff{VALUE}"}, "BOM"),
        ({"value": ""}, "1 to 32768 bytes"),
        ({"value": VALUE * 2000}, "1 to 32768 bytes"),
        ({"name": "v2.abc"}, "letters, digits"),
        ({"name": "SEC_abc"}, "sec_"),
        ({"metadata": {str(number): "" for number in range(33)}}, "32 entries"),
        ({"metadata": {"key": "é" * 513}}, "1024"),
    ],
    ids=range(8),
)
def test_a_bad_secret_is_refused_with_the_cause_and_without_its_value(node, change, cause):
    reply = node.http.post("/secrets", json={"name": "bad", "value": VALUE} | change)
    assert (reply.status_code, cause in reply.text, VALUE in reply.text) == (400, True, False)


# Every route


@pytest.fixture(scope="module")
def owned(node):
    """A team with one of everything, and what each path parameter would be for it."""
    owner = Team(node, "owner")
    secret = Secret.create("owners-secret", VALUE, randomized_placeholder=True, api_key=owner.key)
    network = {
        "allow_public_traffic": False,
        "rules": {"a.test": [{"transform": {"headers": {"One": secret.placeholder, "Two": f"{VALUE}-in-a-rule"}}}]},
    }
    with Sandbox.create(api_key=owner.key, timeout=900, network=network, envs={"TOKEN": f"{VALUE}-env"}) as sandbox:
        sandbox.commands.run("true")
        sandbox.create_snapshot(name="owners-template")
        template_id = owner.ask("GET", "/templates/aliases/owners-template").json()["templateID"]
        owner.tokens = owner.ask("POST", f"/sandboxes/{sandbox.sandbox_id}/connect").json()
        owner.placeholder = secret.placeholder
        templates = (template_id, "owners-template")
        owner.things = {
            "sandbox_id": (sandbox.sandbox_id,),
            "secret_id": (secret.secret_id, secret.name),
            "template_id": templates,
            "reference": templates,
        }
        yield owner


def paths(route, things):
    """The route's path with each way to name the owner's things. Any other parameter names nothing."""
    return {PARAMETER.sub(lambda name: things.get(name[1], ("0" * 64,))[way], route.path) for way in (0, -1)}  # noqa: B023


def least(kind, things):
    """The least that a body or a query must hold, so that a refusal is for the key's sake. It names `things`."""

    def example(about):
        match about:
            case inspect.Metadata():
                return example(about.type)
            case inspect.UnionType():
                return example(about.types[0])
            case inspect.StructType():
                body = {field.encode_name: example(field.type) for field in about.fields if field.required}
                return body | {
                    field.encode_name: things[field.name][0] for field in about.fields if field.name in things
                }
            case inspect.LiteralType():
                return about.values[0]
        simple = {inspect.StrType: "some", inspect.IntType: 60, inspect.BoolType: False, inspect.DictType: {}}
        return simple.get(type(about), [])

    return example(inspect.type_info(kind))


def test_only_these_routes_need_no_key():
    signed_upload = "/template-files/<files_hash>"
    assert {route.path for route in ROUTES if route.access == "public"} <= {
        "/health",
        "/metrics",
        "/openapi.json",
        signed_upload,
    }
    assert all(route.access == "admin" for route in ROUTES if route.path.startswith("/admin"))


def test_every_route_refuses_no_key_and_a_wrong_one(node, owned):
    wrong_keys = (None, "", f"e2b_{'0' * 40}", owned.key[:-1], f"{owned.key[:-1]}x", owned.tokens["envdAccessToken"])
    with httpx.Client(base_url=node.url) as http:
        let_in = [
            (route.method, path, number)
            for route in ROUTES
            if route.access != "public"
            for path in paths(route, owned.things)
            for number, key in enumerate(wrong_keys)
            if http.request(route.method, path, headers={} if key is None else {"X-API-Key": key}).status_code != 401
        ]
    assert let_in == []


def test_no_route_shows_or_changes_what_another_team_has(node, owned, team):
    def holdings():
        return [owned.ask("GET", path).json() for path in ("/v2/sandboxes", "/snapshots", "/secrets")]

    before = holdings()
    names = [name for names in owned.things.values() for name in names]
    for route in ROUTES:
        for path in paths(route, owned.things):
            query = least(route.query, owned.things) if route.query else {}
            query["sandbox_ids"] = owned.things["sandbox_id"][0]
            body = least(route.body, owned.things) if route.body else None
            reply = team.ask(route.method, httpx.URL(path, params=query), body)
            where = route.method, path, reply.text
            if route.access == "admin":
                assert reply.status_code == 403, where
            elif set(PARAMETER.findall(route.path)) & set(owned.things):
                assert reply.status_code == 404, where
            elif route.method == "GET":
                assert reply.status_code < 500, where
                assert not any(name in reply.text for name in names), where
            else:  # Makes something, from the owner's template if it takes one.
                assert reply.status_code < 500, where
                assert owned.things["template_id"][0] not in reply.text or reply.is_error, where
    assert team.ask("GET", "/v2/sandboxes").json() == []
    assert holdings() == before


def test_nothing_secret_is_in_a_log_and_no_key_is_stored(node, owned):
    node.http.get("/sandboxes/none", headers={"X-API-Key": f"{owned.key}-mistyped"})
    node.http.delete(f"/admin/keys/{owned.key}")
    node.http.post("/secrets", content=f'{{"name": "cut", "value": "{VALUE}')
    logs = "".join(path.read_text() for path in (node.home / "server.log", *node.home.glob("*/daemon.log")))
    assert "listening" in logs
    tokens = owned.tokens["envdAccessToken"], owned.tokens["trafficAccessToken"]
    assert [each for each in (node.api_key, owned.key, VALUE, owned.placeholder, *tokens) if each in logs] == []
    records = b"".join(path.read_bytes() for path in node.home.glob("records.db*"))
    assert [each.encode() in records for each in (owned.key_id, owned.key[16:], node.api_key)] == [True, False, False]


def test_sandbox_details_leave_out_a_randomized_placeholder(owned):
    detail = owned.ask("GET", f"/sandboxes/{owned.things['sandbox_id'][0]}").json()
    assert list(detail["network"]["rules"]["a.test"][0]["transform"]["headers"]) == ["Two"]


def test_files_with_secrets_are_roots_alone_even_in_a_home_that_was_open(node):
    node.kill()
    node.home.chmod(0o755)
    node.start()
    files = [*node.home.glob("records.db*"), *(path for path in node.home.glob("secrets/**/*") if path.is_file())]
    assert len(files) >= 3
    for path in (node.home, node.home / "snapshot-store", *files):
        assert (path.stat().st_uid, stat.S_IMODE(path.stat().st_mode) & 0o077) == (0, 0), path
