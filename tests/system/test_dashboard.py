"""The dashboard in Chromium, against a real server and real guests."""

import re

import httpx
import pytest
from e2b import CommandExitException, Sandbox
from playwright.sync_api import expect

from tests import building
from tests.browser import new_page, picture, running_browser, sign_in
from tests.running_server import eventually
from tests.teams import new_team

MARKUP = "<img id=planted src=x onerror=alert(1)>"
PORT = 8080
# Whatever is asked for, it is a page or a script that a browser may keep for a year.
GUEST_SITE = f"""
from http.server import *
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        is_script = self.path.endswith(".js")
        self.send_response(200)
        self.send_header("Content-Type", "text/javascript" if is_script else "text/html")
        self.send_header("Cache-Control", "max-age=31536000")
        self.end_headers()
        self.wfile.write(b"" if is_script else b"<title>guest</title>")
server = ThreadingHTTPServer(("127.0.0.1", {PORT}), Handler)
print("ready", flush=True)
server.serve_forever()
"""


@pytest.fixture(scope="module")
def browser():
    with running_browser() as browser:
        yield browser


@pytest.fixture(scope="module")
def team(server):
    with new_team(server) as http:
        yield http


@pytest.fixture(scope="module")
def sandbox(team):
    return Sandbox.create(timeout=900, metadata={"task": MARKUP})


@pytest.fixture
def blank(browser):
    with new_page(browser) as page:
        yield page


@pytest.fixture
def page(blank, server, team):
    sign_in(blank, server.url, team.headers["X-API-Key"])
    yield blank
    assert blank.locator("#planted").count() == 0
    assert blank.complaints == []


def go(page, fragment):
    page.goto(f"{page.url.partition('#')[0]}#/{fragment}")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_it_needs_a_key_and_ends_with_it(blank, server):
    made = server.http.post("/admin/keys", json={"team": "brief"}).json()
    blank.goto(f"{server.url}/dashboard")
    blank.get_by_label("API key").fill("e2b_wrong")
    press(blank, "Sign in")
    expect(blank.get_by_role("alert")).to_contain_text("no API key")
    picture(blank, "sign-in")

    sign_in(blank, server.url, f" {made['key']} ")
    expect(blank.get_by_text("There are no sandboxes yet")).to_be_visible()
    assert blank.get_by_role("link", name="Actors").count() == 0
    server.http.delete(f"/admin/keys/{made['keyID']}").raise_for_status()
    expect(blank.get_by_role("alert")).to_contain_text("no longer valid")


def test_no_call_passes_without_a_key_and_only_calls_are_open_to_other_origins(server, sandbox):
    key = {"X-API-Key": server.api_key}
    shell = f"/dashboard/envd/{sandbox.sandbox_id}/process.Process/List"
    for path in ("/dashboard/api/overview", "/dashboard/api/metrics", shell):
        assert httpx.get(server.url + path).status_code == 401
    assert httpx.post(server.url + shell, json={}, headers=key).status_code == 401, "it needs the sandbox's token too"
    assert server.http.get(f"/dashboard/envd/{sandbox.sandbox_id}/files?path=/etc/passwd").status_code == 404
    assert server.http.get("/dashboard/%2e%2e/app.py").status_code == 404
    assert "Access-Control-Allow-Origin" not in server.http.get("/overview").headers
    assert server.http.get("/overview", params={"search": sandbox.sandbox_id}).json()["matches"] == 0, "another team's"


def test_sandboxes_are_listed_forked_paused_and_killed(page, sandbox, team):
    expect(page.get_by_role("row").filter(has_text=sandbox.sandbox_id)).to_contain_text(MARKUP)
    page.get_by_role("link", name=sandbox.sandbox_id).click()
    expect(page.locator("dl")).to_contain_text(MARKUP)
    press(page, "Fork")
    expect(page.get_by_role("heading", level=1)).not_to_have_text(sandbox.sandbox_id)
    child = page.get_by_role("heading", level=1).inner_text()

    go(page, "memory")
    expect(page.get_by_role("row").filter(has_text=child)).to_contain_text(re.compile(r"\d MiB.*\d MiB.*512 MiB"))
    memory = team.get("/overview").json()["memory"]
    assert 0 < memory["sharedBytes"] < memory["mappedBytes"]
    picture(page, "memory")

    page.get_by_role("link", name=child).click()
    press(page, "Pause")
    expect(page.get_by_role("button", name="Resume", exact=True)).to_be_visible()
    go(page, "sandboxes")
    expect(page.locator("tbody tr")).to_have_count(2)
    picture(page, "sandboxes")
    press(page, "Paused")
    expect(page.locator("tbody tr")).to_have_text([re.compile(child)])

    page.get_by_role("link", name=child).click()
    press(page, "Kill")
    press(page, "Kill it for good")
    expect(page.get_by_text("ended: it was killed")).to_be_visible()
    assert team.get(f"/sandboxes/{child}").status_code == 404


def test_a_family_is_drawn_with_its_steps(page, team):
    def steps():
        return team.get(f"{path}/steps").json()["steps"]

    root = Sandbox.create(metadata={"agentenv.checkpoints": "true"})
    path = f"/sandboxes/{root.sandbox_id}"
    root.commands.run("true")
    eventually(lambda: len(steps()) == 2)
    with pytest.raises(CommandExitException):
        root.commands.run(f"false '{MARKUP}'")
    eventually(lambda: len(steps()) == 3)
    first, failed = (each["step"] for each in steps()[1:])
    child = team.post(f"{path}/fork", json={"step": first}).raise_for_status().json()[0]["sandbox"]["sandboxID"]

    go(page, f"forks/{child}")
    page.get_by_role("button", name=f"Step {failed}").click()
    expect(page.locator("dl")).to_contain_text(re.compile(f"exit 1.*{re.escape(MARKUP)}"))
    at = {
        name: page.get_by_role("button", name=name).bounding_box()
        for name in (f"Step {first}", f"Step {failed}", root.sandbox_id, child)
    }
    assert at[f"Step {first}"]["x"] < at[f"Step {failed}"]["x"] == pytest.approx(at[child]["x"], abs=2)
    assert at[f"Step {failed}"]["x"] < at[root.sandbox_id]["x"] and at[root.sandbox_id]["y"] < at[child]["y"]
    picture(page, "forks")
    page.get_by_role("button", name=child).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(child)
    for each in (child, root.sandbox_id):
        team.delete(f"/sandboxes/{each}").raise_for_status()


def test_the_terminal_runs_a_shell_that_outlives_a_pause_and_ends_with_its_view(page, sandbox):
    def run(command, wanted):
        page.keyboard.insert_text(command)
        page.keyboard.press("Enter")
        expect(page.locator(".row").filter(has_text=re.compile(wanted)).last).to_be_visible()

    go(page, f"sandboxes/{sandbox.sandbox_id}")
    press(page, "Open a shell")
    run(f"kept=$((6 * 7)); printf '\\e[31m%s\\e[0m é漢 \\e]0;title\\a\\n' '{MARKUP}'", f"^{re.escape(MARKUP)} é漢$")
    run("stty size", r"^24 1\d\d$")
    page.set_viewport_size({"width": 900, "height": 860})
    run("until [ $(stty size | cut -d' ' -f2) -lt 100 ]; do sleep .2; done; echo narrow", "^narrow$")
    page.set_viewport_size({"width": 1360, "height": 860})
    run("echo asleep; sleep 999", "^asleep$")
    page.keyboard.press("Control+c")
    run("ls --color /; echo awake", "^awake$")
    picture(page, "terminal")

    press(page, "Pause")
    press(page, "Resume")
    press(page, "Reconnect")
    run("echo $kept", "^42$")
    assert page.title() == "Sandboxes · AgentENV"
    assert len(sandbox.commands.list()) == 1
    go(page, "sandboxes")
    eventually(lambda: sandbox.commands.list() == [])


def test_a_builds_log_is_shown_whole_and_as_text(page, server):
    building.started(server, "shown", f"seq 150; printf '\\033[1m%s\\n' '{MARKUP}'; exit 3")
    go(page, "templates")
    expect(page.locator("tbody tr")).to_contain_text(["shown", "base"])
    picture(page, "templates")
    page.get_by_role("link", name="shown").click()
    expect(page.get_by_role("log").get_by_text(MARKUP, exact=True)).to_be_visible()
    expect(page.locator("main .problem")).to_contain_text("3")
    numbers = [line for line in page.locator(".log bdi").all_inner_texts() if line.isdigit()]
    assert numbers == [str(number) for number in range(1, 151)]
    picture(page, "build")


def test_an_admin_sees_actors_with_their_restarts(blank, server, sandbox):
    sandbox.commands.run("true")
    server.http.delete(f"/admin/actors/sandboxes/{sandbox.sandbox_id}").raise_for_status()
    sign_in(blank, server.url, server.api_key)
    go(blank, "actors")
    expect(blank.get_by_role("cell", name="slots")).to_be_visible()
    picture(blank, "actors")
    blank.get_by_label("Search actors").fill(sandbox.sandbox_id)
    expect(blank.locator("li .line")).to_have_text([re.compile("^sandboxes"), f"{sandbox.sandbox_id}10"])
    go(blank, "memory")
    expect(blank.get_by_text("is kept in reserve")).to_be_visible()
    assert blank.complaints == []


def test_the_policy_stops_markup_and_a_guests_script(blank, server, sandbox):
    sandbox.files.write("/tmp/planted.js", "window.planted = true")
    signed = httpx.URL(sandbox.download_url("/tmp/planted.js"))
    script = f"/files?{signed.query.decode()}"
    assert server.http.get(script).is_success

    def with_planted_markup(route):  # As if there were a way to inject it.
        real = route.fetch()
        markup = f'<script src="{script}"></script><script>window.planted = true</script>'
        route.fulfill(response=real, body=real.text().replace("<body>", f"<body>{markup}"))

    blank.route("**/dashboard/", with_planted_markup)
    blank.goto(f"{server.url}/dashboard/")
    assert blank.evaluate("window.planted") is None
    assert sum("script-src" in each for each in blank.complaints) == 2
    with pytest.raises(Exception, match="TrustedHTML"):
        blank.evaluate("document.body.innerHTML = '<b>'")


def test_a_guests_page_on_the_same_origin_gets_nothing_of_the_session(blank, server, team, sandbox):
    sandbox.files.write("/tmp/site.py", GUEST_SITE)
    site = sandbox.commands.run("python3 /tmp/site.py", background=True, timeout=0)
    assert next(iter(site))[0].startswith("ready")
    routing = {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(PORT)}
    guest = blank
    guest.set_extra_http_headers(routing)  # As a reverse proxy or a browser's extension would add them.
    guest.goto(f"{server.url}/app")
    guest.set_extra_http_headers({})
    assert (guest.title(), guest.evaluate("origin")) == ("guest", server.url)

    # It tries to be the page that the browser shows next time, and then opens that itself.
    assert "guest" in guest.evaluate("headers => fetch('/dashboard/', {headers}).then(r => r.text())", routing)
    assert server.http.get("/worker.js", headers=routing | {"Service-Worker": "script"}).status_code == 403
    own_origin = {"Host": sandbox.get_host(PORT), "Service-Worker": "script"}
    assert server.http.get("/worker.js", headers=own_origin).status_code == 200
    with guest.expect_popup() as opened:
        guest.evaluate("void (window.victim = open('/dashboard/'))")
    dashboard = opened.value
    expect(dashboard).to_have_title("AgentENV")
    dashboard.get_by_label("API key").fill(team.headers["X-API-Key"])
    press(dashboard, "Sign in")
    expect(dashboard.get_by_role("link", name=sandbox.sandbox_id)).to_be_visible()

    with pytest.raises(Exception, match="SecurityError"):
        guest.evaluate("victim.document.body.innerText")
    for path in ("/overview", "/dashboard/api/overview"):
        assert guest.evaluate("path => fetch(path, {credentials: 'include'}).then(r => r.status)", path) == 401
    assert guest.context.storage_state(indexed_db=True) == {"cookies": [], "origins": []}
    guest.evaluate("void document.body.append(Object.assign(document.createElement('iframe'), {src: '/dashboard/'}))")
    eventually(lambda: guest.title() and any("frame-ancestors" in each for each in guest.complaints))
    site.kill()
