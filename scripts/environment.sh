# Sourced by the other scripts, from the top of the checkout.

# use_venv EXTRAS [FOLDER]: make the environment (.venv) if it is missing, install the project
# there, and activate it.
use_venv() {
    local target=".${1:+[$1]}" venv="${2:-.venv}"
    local stamp="$venv/installed-${1:-core}"
    if [ ! -x "$venv/bin/python" ]; then
        local python
        for python in "${PYTHON:-python3}" python3.11 python3.12 python3.13 python3.14 ""; do
            [ -n "$python" ] || { echo "Python 3.11 or later is needed: set PYTHON." >&2; exit 1; }
            "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
        done
        "$python" -m venv --clear "$venv"
    fi
    . "$venv/bin/activate"
    if ! cmp -s pyproject.toml "$stamp"; then
        echo "Installing $target into $venv" >&2
        python -m pip install --quiet --editable "$target"
        cp pyproject.toml "$stamp"
    fi
}
