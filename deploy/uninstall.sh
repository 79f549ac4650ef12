#!/bin/sh
# Takes AgentENV off this host. Running sandboxes end; `aenv drain` beforehand pauses them instead.
# The home and the settings stay. With DESTDIR, it only removes the files below that directory.
set -eu
root=${DESTDIR-}
unit=$root/etc/systemd/system/aenv-server.service

fail() {
    echo "uninstall: $1" >&2
    exit 1
}

[ $# = 0 ] || fail "usage: $0"
if [ -z "$root" ]; then
    [ "$(id -u)" = 0 ] || fail "it needs root; use sudo"
    if [ -f "$unit" ]; then
        systemctl disable --quiet --now aenv-server
        # With the service's variables, which may name its home. As systemd reads them, since a shell would differ.
        systemd-run --quiet --wait --pipe --collect --setenv AENV_CONFIG_PATH=/etc/aenv/aenv.toml \
            --property EnvironmentFile=-/etc/aenv/env /usr/local/bin/aenv-server uninstall
        rm "$unit"
        systemctl daemon-reload
    elif [ -x /usr/local/bin/aenv-server ]; then
        /usr/local/bin/aenv-server --config "${AENV_CONFIG_PATH:-/etc/aenv/aenv.toml}" uninstall
    fi
fi
rm -rf "$unit" "$root/usr/local/bin/aenv" "$root/usr/local/bin/aenv-server" "$root"/opt/aenv/aenv-*
rmdir "$root/opt/aenv" 2>/dev/null || true
echo "Uninstalled. The settings in /etc/aenv and the home, by default /var/lib/aenv, are still there."
