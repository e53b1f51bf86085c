# Sourced by the other scripts. `ensure_installed LOCK [VENV [ARGS]]` installs requirements/LOCK.txt if necessary.
# ARGS are the arguments of the strictserve command that runs next.
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd -P)

ensure_installed() {
    local lock=$1 venv=$root/${2:-.venv} python
    local stamp=$venv/$lock.installed
    # The stamp includes the checkout's path, because a moved virtual environment still refers to its old path.
    if [[ -x $venv/bin/python && -f $stamp && $(<"$stamp") == "$root"$'\n'"$(<"$root/requirements/$lock.txt")" ]]; then
        return
    fi
    for python in python3 python3.14 python3.13 python3.12 python3.11; do
        if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            # Standard input and output belong to the command that follows.
            PYTHONSAFEPATH= "$python" "$root/scripts/install.py" "$lock" "$venv" "${@:3}" </dev/null >&2
            return
        fi
    done
    echo "strictserve needs Python 3.11 or newer: install it, and put python3 on your PATH" >&2
    exit 1
}
