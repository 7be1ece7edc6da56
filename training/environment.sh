# shellcheck shell=bash
# The trainers' Python environment. Scripts source this file, after they define `say` and `fail`.

# Usage: install_training FOLDER [COMMAND]    COMMAND installs a Debian package that is missing
# PyTorch from PyPI brings several GB of CUDA libraries, so a machine without a GPU takes conda-forge's if it can.
install_training() {
    local env=$1 pins conda
    pins=$(dirname "${BASH_SOURCE[0]}")/requirements.txt
    cmp -s "$pins" "$env/installed.txt" && return
    say "installing PyTorch into $env"
    rm -rf "$env"
    if ! command -v nvidia-smi >/dev/null && conda=$(type -P micromamba || type -P mamba || type -P conda); then
        "$conda" create --quiet --yes --prefix "$env" --override-channels --channel conda-forge \
            python=3.12 pytorch-cpu=2.8 pip
    else
        python3 -c 'import ensurepip' 2>/dev/null || "${2:-false}" python3-venv ||
            fail "training needs Python's venv; install python3-venv or micromamba, and try again"
        python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' ||
            fail "training needs Python 3.10 or newer; train on another machine, and copy the result"
        python3 -m venv "$env"
    fi
    "$env/bin/python" -m pip install --quiet --disable-pip-version-check -r "$pins"
    cp "$pins" "$env/installed.txt"
}

# Without these, glibc returns each large tensor to the kernel, and a step takes much longer.
keep_freed_memory() {
    export MALLOC_MMAP_THRESHOLD_=4000000000 MALLOC_TRIM_THRESHOLD_=8000000000 MALLOC_TOP_PAD_=500000000
}
