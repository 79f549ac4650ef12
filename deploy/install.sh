#!/bin/sh
# Installs or upgrades AgentENV on Debian or Ubuntu, from what `make dist` has built. Sandboxes keep running.
# With DESTDIR, the files only go below that directory: no package is installed, and nothing is started.
set -eu
usage="usage: $0 [--no-service] [DIRECTORY with aenv and aenv-server]"
source=$(cd "$(dirname "$0")/.." && pwd)
root=${DESTDIR-}
service=yes

fail() {
    echo "install: $1" >&2
    exit 1
}

if [ "${1-}" = --no-service ]; then service= && shift; fi
case ${1-} in -*) fail "$usage" ;; esac
dist=${1:-$source/dist}
for name in aenv aenv-server; do [ -f "$dist/$name" ] || fail "$dist/$name is missing; run \`make dist\`"; done

if [ -z "$root" ]; then
    [ "$(id -u)" = 0 ] || fail "it needs root; use sudo"
    command -v apt-get >/dev/null || fail "it needs Debian or Ubuntu"
    [ -z "$service" ] || [ -d /run/systemd/system ] || fail "systemd is not running here; give --no-service"
    apt-get update -qq
    sed -n 's/^PACKAGES := //p' "$source/Makefile" | sed 's/python3-venv/ca-certificates/' |
        DEBIAN_FRONTEND=noninteractive xargs apt-get install -qq --yes --no-install-recommends
fi

# Each is unpacked and tried before either replaces what works.
for name in aenv aenv-server; do AENV_UNPACK_PATH=$root/opt/aenv sh "$dist/$name" --help >/dev/null; done
for name in aenv aenv-server; do
    install -D -m 755 "$dist/$name" "$root/usr/local/bin/.$name"
    mv -f "$root/usr/local/bin/.$name" "$root/usr/local/bin/$name"
done
[ -e "$root/etc/aenv/aenv.toml" ] || install -D -m 600 "$source/config/aenv.toml" "$root/etc/aenv/aenv.toml"

# An earlier release stays for as long as anything runs from it, as the storage daemon may.
for tree in "$root"/opt/aenv/aenv-*; do
    head -qn 30 "$root/usr/local/bin/aenv" "$root/usr/local/bin/aenv-server" | grep -qaF -e "-${tree##*-}" && continue
    [ -n "$(find /proc/[0-9]*/exe -maxdepth 0 -lname "$(realpath "$tree")/*" 2>/dev/null)" ] || rm -rf "$tree"
done

[ -n "$service" ] || exit 0
install -D -m 644 "$source/deploy/aenv-server.service" "$root/etc/systemd/system/aenv-server.service"
[ -z "$root" ] || exit 0
systemctl daemon-reload
systemctl enable --quiet aenv-server
systemctl restart aenv-server
echo "Installed. A first start takes a few minutes: see \`journalctl -fu aenv-server\`. Then try \`sudo aenv start\`."
