# Sourced by the other scripts in this directory.
set -euo pipefail
project=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
bin=$project/.venv/bin
python_version=$(<"$project/.python-version")

has_required_version() {
    [[ $("$1" --version 2>/dev/null) == "Python $python_version."* ]]
}

# Print the path of the interpreter that .python-version names, or exit with status 2. The search
# runs in the project's directory, where version managers such as pyenv read that file.
find_python() (
    [ -n "${PYTHON:-}" ] || cd "$project"
    for candidate in "${PYTHON:-python$python_version}" "${PYTHON:-python3}"; do
        if has_required_version "$candidate"; then
            exec "$candidate" -c 'import sys; print(sys.executable)'
        fi
    done
    echo "hexsym needs Python $python_version (h5py and numexpr have no wheels for a later one):" \
        "install it from python.org or with 'uv python install $python_version'," \
        "or set PYTHON to its path." >&2
    exit 2
)

# install_project [EXTRA]: install the project in .venv, unless pyproject.toml is unchanged since
# the last installation. A .venv of another Python version is replaced.
install_project() {
    local python stamp_file=$project/.venv/installed-${1:-core}
    if [ ! -x "$bin/pip" ] || ! has_required_version "$bin/python"; then
        python=$(find_python)
        "$python" -m venv --clear "$project/.venv"
    fi
    cmp -s "$project/pyproject.toml" "$stamp_file" && return
    echo "Installing hexsym${1:+[$1]} in .venv ..." >&2
    "$bin/pip" install --quiet --disable-pip-version-check --editable "$project${1:+[$1]}" >&2
    # pip does not compile an editable installation, and containers often disable bytecode caching.
    "$bin/python" -m compileall -q "$project/hexsym" "$project/index/hexsym_index"
    cp "$project/pyproject.toml" "$stamp_file"
}

# run_measurement MODULE [ARGUMENT...]: run a module of tools/ with every library on one thread.
run_measurement() {
    install_project peers
    export OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 NUMEXPR_NUM_THREADS=1
    PYTHONPATH=$project/tools${PYTHONPATH:+:$PYTHONPATH} exec "$bin/python" -m "$@"
}
