#!/bin/sh
# AgentENV in one file: this script, and after it an archive with Python and all packages. See bundle.py.
# It is unpacked once, and for good: the storage daemon runs from there, and outlives the server and an upgrade.
set -eu
name=@NAME@
if [ -n "${AENV_UNPACK_PATH-}" ]; then
    parent=$AENV_UNPACK_PATH
elif [ -O / ]; then # We are root, who must not run what lies in the home that sudo may have passed on.
    parent=/opt/aenv
else
    parent=${XDG_DATA_HOME:-$HOME/.local/share}/aenv
fi
tree=$parent/$name-@DIGEST@

fail() {
    echo "$name: $1" >&2
    exit 1
}

# The tree's name is no secret, so in a place like /tmp anyone could have made it first, or could swap it.
require_ours() {
    case $(stat -c '%A %u' -- "$1") in
    d???????w[x-]\ *) ;;
    d*\ 0 | d*\ "$(id -u)") return ;;
    esac
    fail "another user could change $1; set AENV_UNPACK_PATH to a directory of your own"
}

[ -d "$tree" ] || (
    [ "$(uname -sm)" = "@SYSTEM@" ] || fail "this file is for @SYSTEM@; elsewhere, install with pip"
    umask 022
    { mkdir -p "$parent" && scratch=$(mktemp -d "$parent/.$name-XXXXXX"); } ||
        fail "cannot write to $parent; set AENV_UNPACK_PATH to another directory"
    trap 'rm -rf "$scratch"' EXIT
    trap 'exit 1' HUP INT TERM
    require_ours "$parent/."
    tail -n +@ARCHIVE_LINE@ "$0" | tar -xzo -C "$scratch" || fail "cannot unpack: $0 is damaged, or the disk is full"
    "$scratch/bin/python3" -c "" || fail "cannot run: it needs @LIBC@ or later, and $parent mounted without noexec"
    chmod 755 "$scratch"
    sync -f "$scratch"
    mv -T "$scratch" "$tree" 2>/dev/null || [ -d "$tree" ] # Another run may have been quicker.
)
require_ours "$parent/."
require_ours "$tree"
exec "$tree/bin/python3" "$tree/bin/$name" "$@"
