# Source this before `ray start`, whose processes inherit the secrets. It fails if there is no API key.
export PATH=~/.podserve/venv/bin:$PATH
ulimit -Sn "$(ulimit -Hn)"  # Every open request holds a socket.
umask 077  # Ray opens its folders to every user, so its logs and what it spills must be private themselves.

set -a
source ~/.podserve-secrets
set +a
if [ -z "${PODSERVE_API_KEY:-}" ]; then
    echo "Put a PODSERVE_API_KEY in ~/.podserve-secrets. Without one, the server would answer anyone." >&2
    return 1
fi
