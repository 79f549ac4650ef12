"""What a build runs in the guest for its own purposes. The tools drive's shell needs nothing from the image."""

BUSYBOX = "/run/agentenv/usr/bin/busybox"

# Each command has a cgroup, which also holds whatever it left running.
END_OTHER_PROCESSES = r"""
read -r own < /proc/self/cgroup
own=/sys/fs/cgroup${own#0::}
for group in "${own%/*}"/*/; do
    [ "$group" = "$own/" ] && continue
    while { read -r _ populated < "$group/cgroup.events" && [ "$populated" = 1 ]; } 2>/dev/null; do
        echo 1 > "$group/cgroup.kill"; usleep 10000
    done 2>/dev/null
done
true
"""

# Arguments: the name, and `sudo` or nothing.
ADD_USER = r"""
set -e
name=$1 home=/home/$1
mkdir -p /etc
[ -s /etc/passwd ] || echo 'root:x:0:0:root:/root:/bin/sh' > /etc/passwd
[ -s /etc/group ] || echo 'root:x:0:' > /etc/group
id_in() { awk -F: -v name="$name" '$1 == name { print $3; exit }' "$1"; }
append() { [ -z "$(tail -c 1 "$1")" ] || echo >> "$1"; echo "$2" >> "$1"; }
if [ -z "$(id_in /etc/passwd)" ]; then
    uid=$(awk -F: '{ used[$3] } END { for (id = 1000; id in used; id++); print id }' /etc/passwd /etc/group)
    gid=$(id_in /etc/group)
    [ -n "$gid" ] || { gid=$uid; append /etc/group "$name:x:$gid:"; }
    shell=/bin/bash; [ -x $shell ] || shell=/bin/sh
    append /etc/passwd "$name:x:$uid:$gid::$home:$shell"
    [ ! -f /etc/shadow ] || append /etc/shadow "$name:*:20000:0:99999:7:::"
    if [ ! -d "$home" ]; then
        mkdir -p "$home"
        [ ! -d /etc/skel ] || cp -a /etc/skel/. "$home"
    fi
    chown -Rh "$uid:$gid" "$home"
fi
if [ "$2" = sudo ] && [ ! -e "/etc/sudoers.d/$name" ]; then
    mkdir -p /etc/sudoers.d
    echo "$name ALL=(ALL:ALL) NOPASSWD: ALL" > "/etc/sudoers.d/$name"
    chmod 440 "/etc/sudoers.d/$name"
fi
"""

# Arguments: patterns. Prints for each match the pattern, the match and where that really is.
FIND_SOURCES = r"""
IFS=
for pattern; do
    if [ -e "$pattern" ]; then set -f; else set +f; fi
    # The shell's wildcards skip hidden files, and Docker's do not.
    case ${pattern##*/} in \**) hidden=${pattern%/*}/.${pattern##*/};; *) hidden=;; esac
    for match in $pattern $hidden; do
        case $match in */.|*/..) continue;; esac
        [ ! -e "$match" ] || printf '%s\0%s\0%s\0' "$pattern" "$match" "$(realpath "$match")"
    done
done
"""

# Arguments: paths without their leading slash. A bind mount shows the disk without /proc, /dev and the tools.
PACK = r"""
set -e
mkdir -p /run/build-root
mount --bind / /run/build-root
tar -c -f - -C /run/build-root -- "$@"
"""

# Arguments: the URL, the target and a SHA-256 or nothing. The shell's own wget checks no certificates.
DOWNLOAD = r"""
set -e
if [ -x /usr/bin/curl ]; then /usr/bin/curl --fail --silent --show-error --location --output "$2" "$1"
elif [ -x /usr/bin/wget ]; then /usr/bin/wget -q -O "$2" "$1"
elif [ -n "$3" ] || [ "${1#http://}" != "$1" ]; then wget -q -O "$2" "$1"
else echo 'ADD of an https URL needs curl or wget in the image, or --checksum'; exit 1
fi
found=$(sha256sum < "$2")
[ -z "$3" ] || [ "${found%% *}" = "$3" ] || { echo "the checksum is sha256:${found%% *}, not sha256:$3"; exit 1; }
"""
