"""Template builds through E2B's own client."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import BuildException, RateLimitException, Sandbox, SandboxException, Template, wait_for_port

from tests.building import ended, executed, on_base, register, run_in, says, started, status, upload, write_tree
from tests.registry import busybox_image, derived, running_registry, tar_of
from tests.running_server import eventually
from tests.teams import new_team

FOR_EVER = "echo begun; sleep 9999"


@pytest.fixture(scope="module")
def registry():
    with running_registry() as registry:
        yield registry


def builder_count(server):
    """For a server without pools."""
    return sum("qemu" in command[0] for command in server.processes().values())


def test_steps_shape_the_sandbox_and_only_the_start_command_runs_in_it(server, tmp_path):
    write_tree(tmp_path, {"site/index.html": "welcome"})
    template = (
        on_base(tmp_path)
        .set_envs({"GREETING": "hello", "PATH": "/opt/tools:$PATH", "ODD": "a'b\"c ${"})
        .run_cmd("whoami > /tmp/first; pwd >> /tmp/first; sleep 1111 & sudo setsid sleep 2222 &")
        .run_cmd("echo $GREETING from $(whoami) > /second", user="root")
        .set_user("bob")
        .set_workdir("/srv/$GREETING")
        .copy("site", ".")
        .set_start_cmd("busybox() { /run/agentenv/usr/bin/busybox $@; }; busybox httpd -f -p 8080", wait_for_port(8080))
    )
    Template.build(template, "shaped")
    with Sandbox.create("shaped") as sandbox:

        def run(command):
            return sandbox.commands.run(command).stdout.strip()

        assert run("curl -s localhost:8080") == "welcome"
        assert run("cat /tmp/first /second") == "user\n/home/user\nhello from root"
        assert run("whoami; pwd; stat -c %U . index.html") == "bob\n/srv/hello\nbob\nbob"
        assert run("echo $ODD") == "a'b\"c ${"
        assert run("echo $PATH").startswith("/home/bob/.local/bin:/opt/tools:/usr/local/sbin:")
        assert run("pgrep -a sleep || true") == ""

    # A template on top of it runs its steps without the service, and then starts it again.
    Template.build(
        Template().from_template("shaped").run_cmd("! curl -s localhost:8080 && echo new > index.html"), "top"
    )
    assert run_in("top", "curl -s localhost:8080") == "new"


def test_copy_follows_dockers_rules(server, tmp_path):
    long_name = "n" * 200
    files = {"a.txt": "a", "b.txt": "b", "c.md": "c", "dir/sub/deep": "d", "dir/.hidden": "h", f"dir/{long_name}": ""}
    write_tree(tmp_path, files | {"root/lib/added": "l", "dir/secret.env": "s", ".dockerignore": "**/*.env"})
    (tmp_path / "dir/link").symlink_to("/etc/passwd")
    (tmp_path / "dir/twin").hardlink_to(tmp_path / "dir/sub/deep")
    (tmp_path / "dir/sub/deep").chmod(0o751)
    (tmp_path / "large").write_bytes(large := os.urandom(3_000_000))
    template = (
        on_base(tmp_path)
        .set_user("root")
        .run_cmd("mkdir -p /t/merged/sub && echo old > /t/merged/sub/old && echo old > /t/merged/.hidden")
        .copy("dir", "/t/merged")
        .copy("a.txt", "/t/renamed", user="user", mode=0o600)
        .copy("c.md", "/t/merged")
        .copy("*.txt", "/t/new/", user="7:8", gzip=False)
        .copy("root", "/")
        .copy("large", "home-file")
    )
    Template.build(template, "copied")
    with Sandbox.create("copied") as sandbox:
        found = sandbox.commands.run("cd /t; find . -mindepth 1 -printf '%P %y %m %U:%G %l\n' | sort").stdout
        assert [line.strip() for line in found.splitlines()] == [
            "merged d 755 0:0",
            "merged/.hidden f 644 0:0",
            "merged/c.md f 644 0:0",
            "merged/link l 777 0:0 /etc/passwd",
            f"merged/{long_name} f 644 0:0",
            "merged/sub d 755 0:0",
            "merged/sub/deep f 751 0:0",
            "merged/sub/old f 644 0:0",
            "merged/twin f 751 0:0",
            "new d 755 7:8",
            "new/a.txt f 644 7:8",
            "new/b.txt f 644 7:8",
            "renamed f 600 1000:1000",
        ]
        assert (
            sandbox.commands.run("cat /t/merged/{.hidden,twin} /usr/lib/added; readlink /lib").stdout == "hdlusr/lib\n"
        )
        assert sandbox.files.read("/root/home-file", format="bytes") == large


def test_a_rebuild_runs_only_what_changed(server, tmp_path):
    def template(last, *, skip_from_second=False):
        first = on_base(tmp_path).copy("input", "/tmp/").run_cmd("echo ran 1")
        return (first.skip_cache() if skip_from_second else first).run_cmd("echo ran 2").run_cmd(f"echo ran {last}")

    write_tree(tmp_path, {"input": "old"})
    assert executed(template(3), "cached") == ["1", "2", "3"]
    starts = server.log.count("it was killed")
    assert executed(template(3), "cached") == executed(template(3), "same-by-another-name") == []
    assert server.log.count("it was killed") == starts, "an unchanged rebuild needs no sandbox"
    assert executed(template(4), "cached") == ["4"]
    assert executed(template(4, skip_from_second=True), "cached") == ["2", "4"]
    with new_team(server):
        assert executed(template(4), "cached") == ["1", "2", "4"]
    write_tree(tmp_path, {"input": "new"})
    assert executed(template(4), "cached") == ["1", "2", "4"]
    assert run_in("cached", "cat /tmp/input") == "new"
    assert executed(template(4), "cached", skip_cache=True) == ["1", "2", "4"]


def test_a_failed_step_gives_its_number_output_and_code_and_the_template_stays(server):
    Template.build(on_base().set_envs({"VERSION": "1"}), "steady")
    failing = on_base().set_envs({"VERSION": "2"}).run_cmd("seq 250; printf 'it broke' >&2; exit 3")
    lines = []
    with pytest.raises(BuildException, match=r"(?s)^step 2 failed: the command ended with exit code 3\n.*it broke"):
        Template.build(failing, "steady", on_build_logs=lambda entry: lines.append(entry.message))
    assert [line for line in lines if line.isdigit()] == [str(number) for number in range(1, 251)]
    assert run_in("steady", "echo $VERSION") == "1"
    (failed,) = Template.list_builds("steady", statuses=["error"]).next_items()
    reason = server.http.get(f"/templates/steady/builds/{failed.build_id}/status").json()["reason"]
    assert (reason["step"], reason["logEntries"][-1]["level"]) == ("2", "error")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Template().from_template("absent"), "preparing the base failed: template 'absent' does not exist"),
        (lambda: on_base().run_cmd("true", user="ghost"), "step 1 failed: .*no user 'ghost'"),
        (
            lambda: on_base().set_start_cmd("sleep 9", "sudo sh -c 'echo b > /proc/sysrq-trigger'"),
            "template failed: .*stop",
        ),
        (lambda: on_base().set_user("a b"), "step 1 failed: 'a b' is no user"),
        (lambda: on_base().set_start_cmd("echo no port; exit 4", "false"), "(?s)start command .* code 4\nno port"),
    ],
)
def test_other_failures_name_their_cause(server, make, message):
    with pytest.raises(BuildException, match=message):
        Template.build(make(), "never")
    assert not Template.exists("never")


def test_tags_and_build_ids_lead_to_builds(server):
    first = Template.build(on_base().set_envs({"N": "1"}), "Tagged:v1", tags=["stable"])
    assert Template.exists("tagged") and Template.exists("tagged:v1") and not Template.exists("tagged:default")
    second = Template.build(on_base().set_envs({"N": "2"}), "tagged:v1", tags=["stable", "default"])
    assert second.template_id == first.template_id
    assert {(tag.tag, tag.build_id) for tag in Template.get_tags("tagged")} == {
        (tag, second.build_id) for tag in ("v1", "stable", "default")
    }
    assert run_in(f"tagged:{first.build_id}", "echo $N") == "1"
    assert Template.assign_tags(f"tagged:{first.build_id}", "stable").build_id == first.build_id
    assert [each.tags for each in Template.list_builds("tagged").next_items()] == [["v1", "default"], ["stable"]]
    assert Template.get_info("tagged").default_build.build_id == second.build_id
    assert ["tagged"] in [each.names for each in Template.list().next_items()]
    groups = server.http.get("/templates/tagged/tags/groups", params={"sort": "name_asc", "tagsLimit": 2}).json()
    assert [each["tag"] for each in groups["tags"]] == ["default", "stable"] and groups["nextCursor"]

    Template.remove_tags("tagged", ["stable", "v1"])
    assert server.http.get("/templates/tagged/tags/count").json() == {"total": 1}
    with new_team(server):
        assert not Template.exists("tagged") and not Template.delete(first.template_id)
        with pytest.raises(BuildException, match="404"):
            Template.get_build_status(second)
    assert Template.delete("tagged")
    assert not Template.exists("tagged") and not Template.delete("tagged")


def test_only_the_latest_superseded_builds_are_kept(server):
    builds = [Template.build(on_base(), "churned").build_id for _ in range(4)]
    assert [Template.exists(f"churned:{each}") for each in builds] == [False, True, True, True]


def test_a_build_in_flight_looks_as_harnesses_expect(server):
    with pytest.raises(SandboxException) as unknown:
        Template.get_tags("in-flight")
    assert unknown.value.status_code == 404
    first = Template.build_in_background(on_base().run_cmd(FOR_EVER), "in-flight:t")
    with pytest.raises(BuildException, match=r"^409:"):
        Template.build_in_background(on_base().run_cmd(FOR_EVER), "in-flight:t")
    assert [(tag.tag, tag.build_id) for tag in Template.get_tags("in-flight")] == [("t", first.build_id)]
    assert server.http.get("/templates/aliases/in-flight").json()["templateID"] == first.template_id
    assert not Template.exists("in-flight:t")
    with pytest.raises(SandboxException, match=r"404: .*does not exist"):
        Sandbox.create(f"in-flight:{first.build_id}")

    second = Template.build(on_base(), "in-flight:t")
    assert Template.get_build_status(first).reason.message == f"the build was superseded by build {second.build_id}"


def test_another_size_boots_the_base_with_all_that_it_had_written(server, sandbox):
    sandbox.files.write("/home/user/unsynced", "kept")
    sandbox.create_snapshot("to-resize")
    Template.build(Template().from_template("to-resize"), "resized", cpu_count=2, memory_mb=256)
    assert run_in("resized", "nproc; cat unsynced") == "2\nkept"
    assert Template.get_info("resized").default_build.memory_mb == 256


def test_an_image_without_bash_or_accounts_gets_the_default_user(server, registry, tmp_path):
    image = derived(busybox_image(), tmp_path / "image", [], "--config.env=FROM_IMAGE=yes", "--config.workingdir=/w")
    template = Template().from_image(registry.push(image, "plain")).run_cmd("echo ran $FROM_IMAGE $(whoami) $PWD")
    assert executed(template, "plain") == ["yes user /w"]
    assert executed(template, "plain") == []
    assert run_in("plain", "echo $FROM_IMAGE; id; ls -d ~") == (
        "yes\nuid=1000(user) gid=1000(user) groups=1000(user)\n/home/user"
    )
    with pytest.raises(BuildException, match=r"preparing the base failed: .*absent"):
        Template.build(Template().from_image(f"{registry.host}/absent"), "plain")


def test_a_dockerfiles_path_holds_in_steps_although_the_profile_replaces_it(server, registry, tmp_path):
    profile = b'export PATH=/bin\nfor script in /etc/profile.d/*.sh; do [ ! -r "$script" ] || . "$script"; done\n'
    image = derived(busybox_image(), tmp_path / "image", [tar_of({"etc/profile": profile})])
    dockerfile = f"FROM {registry.push(image, 'profiled')}\nENV PATH=/opt/venv/bin:$PATH\nRUN echo ran $PATH\n"
    (path,) = executed(Template().from_dockerfile(dockerfile), "profiled")
    assert path.startswith("/opt/venv/bin:/usr/local/sbin:")


def test_uploads_need_their_own_url_and_must_be_archives(server):
    template_id, _ = register(server, "uploads")
    link = server.http.get(f"/templates/{template_id}/files/{'a' * 64}")
    assert (link.status_code, link.json()["present"]) == (201, False)
    url, archive = link.json()["url"], tar_of({"file": b"x"})
    assert httpx.put(url.replace("a" * 64, "b" * 64), content=archive).status_code == 403
    assert httpx.put(url.replace("team=default", "team=other"), content=archive).status_code == 403
    for bad in (b"not an archive" * 100, b"\x1f\x8b cut short", tar_of({"../outside": b"x"}), b""):
        assert httpx.put(url, content=bad).status_code == 400
    assert not server.http.get(link.url).json()["present"]
    assert httpx.put(url, content=archive).status_code == 204
    assert server.http.get(link.url).json()["present"]
    with new_team(server) as stranger:
        assert not stranger.get(f"/templates/base/files/{'a' * 64}").json()["present"]
    assert server.http.get(f"/templates/{template_id}/files/short").status_code == 400


def test_the_originals_steps_and_refusals(server):
    path = "/v2/templates/{}/builds/{}".format(*(build := register(server, "original")))
    for bad in (
        {"fromImage": "a", "fromTemplate": "b"},
        {"steps": [{"type": "FLY", "args": ["x"]}]},
        {"steps": [{"type": "ENV", "args": ["a", "b", "c"]}]},
        {"steps": [{"type": "COPY", "args": ["a", "b"]}]},
    ):
        assert server.http.post(path, json=bad).status_code == 400
    steps = [["ARG", "A", "1"], ["EXPOSE", "80"], ["VOLUME", "/data"], ["LABEL", "k", "v"], ["RUN", "test $A = 1"]]
    body = {"fromTemplate": "base", "steps": [{"type": kind, "args": args} for kind, *args in steps]}
    for _ in range(2):
        assert server.http.post(path, json=body, headers={"Idempotency-Key": "once"}).status_code == 202
    assert server.http.post(path, json=body).status_code == 400
    assert ended(server, build)["status"] == "ready"
    stored = (server.home / "snapshot-store/snapshots" / build[1] / "snapshot.json").read_text()
    assert all(word in stored for word in ('"80/tcp"', '"/data"', '"k": "v"'))
    logs = server.http.get("/templates/{}/builds/{}/logs?direction=backward&limit=1".format(*build)).json()
    assert [each["message"] for each in logs["logs"]] == ["Template original is ready"]


NO_POOLS = "[pool]\nlow_watermark = 0\nhigh_watermark = 0\n"


@pytest.mark.config(NO_POOLS)
def test_a_restart_ends_a_build_clearly_and_keeps_the_cache(own_server):
    kept = on_base().run_cmd("echo ran kept")
    assert executed(kept, "kept") == ["kept"]
    for stop in (own_server.kill, lambda: own_server.kill(15)):
        build = started(own_server, "cut", FOR_EVER)
        eventually(lambda build=build: says(own_server, build, "begun"), 120)
        assert (builder_count(own_server), own_server.http.get("/v2/sandboxes").json()) == (1, [])
        stop()
        own_server.start()
        assert "interrupted by a restart" in ended(own_server, build)["reason"]["message"]
        eventually(lambda: builder_count(own_server) == 0)
    assert Template.delete("kept")
    time.sleep(1)  # The sweeper runs meanwhile, and must spare the cache's layers.
    assert executed(kept, "kept") == []
    assert run_in("kept", "echo works") == "works"


LIMITS = """
[build]
running_max = 1
unfinished_per_team_max = 2
ready_timeout_secs = 1
upload_mib_max = 1
cache_mib_max = 0
history_max = 3
"""


@pytest.mark.config(NO_POOLS + LIMITS)
def test_builds_logs_uploads_and_the_cache_are_bounded(own_server):
    layers = set(os.listdir(own_server.home / "snapshot-store/layers"))
    flood = started(own_server, "flood", f"yes $(seq -s '' 999) | head -n 2000; {FOR_EVER}")
    eventually(lambda: says(own_server, flood, "further output is left out", level="warn"), 120)
    queued = started(own_server, "queued", "true")
    eventually(lambda: says(own_server, queued, "Waiting for one of 1 running builds"))
    with pytest.raises(RateLimitException, match="maximum number of concurrent"):
        Template.build(on_base(), "one-too-many")
    assert status(own_server, queued)["status"] == "building"
    assert Template.delete("flood")
    assert ended(own_server, queued)["status"] == "ready"

    with pytest.raises(BuildException, match=r"ready command did not succeed within 1 s"):
        Template.build(on_base().set_ready_cmd("false"), "unready")
    assert upload(own_server, tar_of({"large": bytes(2 << 20)}), compress=True)[1].status_code == 413
    for _ in range(2):
        assert executed(on_base().run_cmd("echo ran 1"), "queued") == ["1"]
    assert len(Template.list_builds("queued").next_items()) == 3

    assert Template.delete("queued")
    eventually(lambda: builder_count(own_server) == 0)
    eventually(lambda: set(os.listdir(own_server.home / "layers")) <= layers)


@pytest.mark.config(NO_POOLS + "[build]\nrunning_max = 1\n")
def test_another_team_shares_neither_a_backlog_nor_the_cache_nor_logs(own_server):
    same = on_base().run_cmd("echo ran 1")
    assert executed(same, "same") == ["1"]
    running = started(own_server, "running", FOR_EVER)
    eventually(lambda: says(own_server, running, "begun"), 120)
    backlog = started(own_server, "backlog", FOR_EVER)
    eventually(lambda: says(own_server, backlog, "Waiting for one of"))
    with new_team(own_server) as stranger:
        build = Template.build_in_background(same, "same")

        def said():
            return [entry.message for entry in Template.get_build_status(build).log_entries]

        eventually(lambda: any(line.startswith("Waiting for one of") for line in said()))
        for template in (running[0], build.template_id, "base"):
            assert stranger.get(f"/templates/{template}/builds/{running[1]}/logs").status_code == 404
        own_server.http.delete("/templates/running").raise_for_status()
        eventually(lambda: "ran 1" in said(), 120)


@pytest.mark.config(NO_POOLS + "[build]\ntimeout_secs = 3\n")
def test_a_build_that_takes_too_long_is_ended(own_server):
    with ThreadPoolExecutor() as threads:
        outcomes = [threads.submit(Template.build, on_base().run_cmd(FOR_EVER), name) for name in ("slow", "slower")]
    assert all("took more than 3 s" in str(each.exception()) for each in outcomes)
    eventually(lambda: builder_count(own_server) == 0)
