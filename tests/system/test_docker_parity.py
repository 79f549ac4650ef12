"""An image behaves in a sandbox as it does in a container, and a sandbox can run containers itself."""

from contextlib import contextmanager

import pytest
from e2b import CommandExitException, Sandbox

from agentenv.vmm.debian import run
from tests.container_images import musl_layer, podman_tree
from tests.registry import TAG, busybox_image, copy, derived, member, running_registry, tar_of
from tests.running_server import eventually, running_server

PATH = "/opt/venv/bin:/usr/sbin:/usr/bin:/bin"
# What Alpine's does.
RESETTING_PROFILE = b"""export PATH="/usr/local/bin:/usr/bin:/bin"
for script in /etc/profile.d/*.sh; do . "$script"; done
"""


@pytest.fixture(scope="module")
def server():
    with running_server("[pool.warm]\nenabled = false\n[pool.vmm]\nenabled = false") as server:
        yield server


@pytest.fixture(scope="module")
def start(server, tmp_path_factory):
    """Starts a sandbox from what `derived` makes of its arguments."""
    with running_registry() as registry:

        @contextmanager
        def start(base, layers, *config, **machine):
            directory = tmp_path_factory.mktemp("image")
            layout = derived(base, directory / "layout", layers, *config)
            body = {"image": registry.push(layout, directory.name), "timeout": 900, "memoryMB": 256} | machine
            reply = server.http.post("/sandboxes-cold", json=body, timeout=600)
            assert reply.status_code == 201, reply.text
            sandbox = Sandbox.connect(reply.json()["sandboxID"], timeout=900)
            yield sandbox
            sandbox.kill()

        yield start


def said(sandbox, command, **options):
    return sandbox.commands.run(command, timeout=300, **options).stdout.strip()


@contextmanager
def fork_of(server, sandbox):
    (forked,) = server.http.post(f"/sandboxes/{sandbox.sandbox_id}/fork").json()
    child = Sandbox.connect(forked["sandbox"]["sandboxID"], timeout=900)
    yield child
    child.kill()


# An image like Alpine's: musl, no bash, no Python and no `user`.


@pytest.fixture(scope="module")
def small_image(tmp_path_factory):
    files = [
        member("etc/profile", RESETTING_PROFILE),
        member("etc/passwd", b"root:x:0:0::/root:/bin/sh\napp:x:70:71::/home/app:/bin/sh\n"),
        member("etc/group", b"root:x:0:\napp:x:71:\nstaff:x:50:app\nother:x:60:\n"),
        member("home/"),
        member("home/app/", uid=70, gid=71),
        member("run/"),
        member("run/app/", uid=70, gid=71, mode=0o750),
    ]
    config = {
        "user": "app", "workingdir": "/not/in/a/layer", "exposedports": "80/tcp", "volume": "/data", "label": "a=b",
        "env": f"PATH={PATH}", "entrypoint": "touch", "cmd": "/tmp/entered",
    }  # fmt: skip
    flags = [f"--config.{name}={value}" for name, value in config.items()]
    layout, layers = tmp_path_factory.mktemp("small") / "layout", [musl_layer(), tar_of(files)]
    return derived(busybox_image(), layout, layers, *flags, "--config.env=ODD=a 'b' $c=")


@pytest.fixture(scope="module")
def small(start, small_image):
    with start(small_image, [], cpuCount=2) as sandbox:
        yield sandbox


def test_the_images_settings_hold_in_forks_snapshots_and_resumes_with_two_cpus(server, small):
    def check(sandbox):
        script = 'echo "$ODD"; echo $PATH $PWD $(id -un); for cpu in 0 1; do taskset -c $cpu echo $cpu; done'
        assert said(sandbox, script).splitlines() == ["a 'b' $c=", f"{PATH} /not/in/a/layer app", "0", "1"]
        assert said(sandbox, "cat /etc/hostname; hostname").split() == [sandbox.sandbox_id] * 2
        context = server.record(sandbox).context
        assert (context.ports, context.volumes, context.labels) == (("80/tcp",), ("/data",), {"a": "b"})
        assert (context.entrypoint, sandbox.files.exists("/tmp/entered")) == (("touch",), False)

    check(small)
    with fork_of(server, small) as child:
        check(child)
        restored = Sandbox.create(child.create_snapshot().snapshot_id)
    check(restored)
    restored.pause()
    check(restored.connect())
    restored.kill()


@pytest.mark.parametrize(
    ("user", "expected"),
    [
        ("app", "70: 71 50 /home/app"),
        ("70", "70: 71 50 /home/app"),
        ("app:other", "70: 60 /home/app"),
        ("4321", "4321: 0 /"),
        ("4321:8765", "4321: 8765 /"),
    ],
)
def test_the_images_user_gets_the_groups_and_home_that_docker_gives(start, small_image, user, expected):
    with start(small_image, [], f"--config.user={user}", cpuCount=2) as sandbox:
        assert said(sandbox, "echo $(id -u): $(id -G) $HOME") == expected


def test_profiles_add_to_the_images_path_and_a_commands_own_path_wins(small):
    small.files.write("/etc/profile.d/tool.sh", "PATH=$PATH:/tool\n", user="root")
    small.files.write("/home/app/.profile", "PATH=/mine:$PATH\n")
    try:
        assert said(small, "echo $PATH; sh -lc 'echo $PATH'").split() == [f"/mine:{PATH}:/tool"] * 2
        assert said(small, "echo $PATH", envs={"PATH": "/bin"}) == "/mine:/bin:/tool"
    finally:
        said(small, "rm /etc/profile.d/tool.sh /home/app/.profile", user="root")


def test_the_usual_devices_names_and_directories_exist(small):
    script = """set -e
    echo shm > /dev/shm/file; cat /dev/fd/3 3< /dev/shm/file; ls /dev/pts/ptmx; stat -c '%U %a' /run/app
    for name in localhost $(hostname); do grep -w $name /etc/hosts | head -1 | cut -f1; done
    cat /sys/fs/cgroup/cgroup.controllers"""
    assert said(small, script).splitlines() == [
        *("shm", "/dev/pts/ptmx", "app 750", "127.0.0.1", "127.0.1.1", "cpu memory pids")
    ]
    assert 100 << 20 < int(said(small, "cat /sys/fs/cgroup/memory.max")) < 256 << 20


def test_musl_runs(small):
    assert said(small, "/lib/ld-musl-x86_64.so.1 2>&1 | head -1") == "musl libc (x86_64)"


def test_the_kernel_loads_modules_as_it_needs_them(small):
    script = """set -e
    ip link add switch type bridge; ip link add wire type veth; : <> /dev/net/tun; : <> /dev/fuse
    cd /dev/shm; mkdir low high merged; mount -t overlay -o lowerdir=low:high overlay merged
    cut -d' ' -f1 /proc/modules"""
    assert {"bridge", "veth", "tun", "overlay"} <= set(said(small, script, user="root").split())


def test_an_image_with_no_shell_and_no_accounts_runs_commands(start):
    with start(None, [tar_of({"data": b"alone"})], "--config.user=65532") as sandbox:
        assert said(sandbox, "echo $(cat /data) $(id -u) $(id -g) $PWD") == "alone 65532 0 /"
        assert said(sandbox, "echo /*", user="root") == "/data /dev /etc /lost+found /proc /run /sys /tmp"


# Debian, with Podman


@pytest.fixture(scope="module")
def debian(start, tmp_path_factory):
    directory = tmp_path_factory.mktemp("podman")
    copy(f"oci:{busybox_image()}:{TAG}", f"dir:{directory}/busybox", "--dest-decompress")
    layer = directory / "layer.tar"
    run("tar", "--create", "--numeric-owner", "--file", layer, "-C", podman_tree(), ".", "-C", directory, "busybox")
    with start(None, [layer], f"--config.env=PATH={PATH}", memoryMB=512) as sandbox:
        yield sandbox
    layer.unlink()


def test_debians_profile_keeps_the_images_path(debian):
    assert [said(debian, "echo $PATH", user=user) for user in ("root", "nobody")] == [PATH] * 2


def test_the_images_modprobe_finds_the_kernels_modules(debian):
    assert {"br_netfilter", "bridge"} <= set(said(debian, "modprobe br_netfilter && lsmod").split())
    with pytest.raises(CommandExitException, match="not found"):
        said(debian, "modprobe no_such_module")


CONTAINER = "echo served > /index.html; exec httpd -f -p 80 -h /"
FETCH = r"exec 3<> /dev/tcp/127.0.0.1/8080; printf 'GET / HTTP/1.0\r\n\r\n' >&3; tail -1 <&3"


def test_a_podman_container_on_a_bridge_is_frozen_for_a_capture_and_lives_on_in_a_fork(server, debian):
    options = "--detach --publish 8080:80 --memory 64m --cpus 0.5"
    container = said(debian, f"podman run {options} dir:/busybox sh -c '{CONTAINER}'").split()[-1]
    eventually(lambda: said(debian, f"({FETCH}) || true") == "served")
    assert {"overlay", "veth", "nf_tables"} <= set(said(debian, "lsmod").split())
    group = said(debian, f"echo /sys/fs/cgroup/*/libpod-{container}")
    assert said(debian, f"cat {group}/memory.max") == str(64 << 20)

    # The kernel announces each change of a cgroup's state. This one stays populated, so that is a freeze or a thaw.
    assert "frozen 0" in debian.files.read(f"{group}/cgroup.events")  # Only of a file that has been looked at.
    watcher = debian.files.watch_dir(group)
    assert watcher.get_new_events() == []

    def fork_with_a_freeze():
        with fork_of(server, debian) as child:
            assert [said(sandbox, FETCH) for sandbox in (child, debian)] == ["served"] * 2
        return "cgroup.events" in [event.name for event in watcher.get_new_events()]

    # A capture can be over before the container has had the CPU, and then there is nothing to announce.
    assert any(fork_with_a_freeze() for _ in range(5))
