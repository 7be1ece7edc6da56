# The table of targets, and where their files go. The other scripts here source it.
# shellcheck shell=bash disable=SC2034

# shellcheck source=scripts/setup
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../scripts/setup"

triple=aarch64-unknown-linux-gnu
work=${SHORTLIST_CROSS_DIR:-$root/target/cross}
dist=${SHORTLIST_DIST:-$root/dist}
version=$(sed -n 's/^version = "\(.*\)"/\1/p' "$root/Cargo.toml")
[[ ! -d $work/toolchain ]] || PATH=$PATH:$work/toolchain/bin

usage() {
    sed -n 's/^# Usage:/usage:/p' "$0" >&2
    exit 2
}

# Installs the package of each COMMAND:PACKAGE whose command is missing.
need() {
    local pair packages=()
    for pair in "$@"; do have "${pair%:*}" || packages+=("${pair#*:}"); done
    apt_install "${packages[@]}" >&2
}

conda_tool() { type -P micromamba || type -P mamba || type -P conda; }

# Usage: conda_install PREFIX PACKAGE...
conda_install() {
    local tool
    tool=$(conda_tool) || fail "$2 comes from conda-forge: install micromamba, mamba or conda and try again"
    say "installing from conda-forge into $1: ${*:2}"
    "$tool" create --yes --quiet --override-channels --channel conda-forge --prefix "$@" >&2
}

# Sets the facts of a target. `glibc` is that of the oldest JetPack that it serves.
select_target() {
    target=$1
    arm_arch=armv8.2-a+dotprod+fp16 cuda_architectures="" cuda_platform="" cuda_least=""
    case $target in
    orin) glibc=2.31 ;;
    armv8) glibc=2.31 arm_arch=armv8-a ;;
    jetpack6-cuda) glibc=2.35 cuda_architectures=87-real cuda_platform=aarch64-linux cuda_least=12.6 ;;
    # The Arm toolkit takes in Orin only from CUDA 13.2, which is JetPack 7.2's.
    jetpack7-cuda) glibc=2.39 cuda_architectures="87-real;110-real" cuda_platform=sbsa-linux cuda_least=13.2 ;;
    *)
        say "the target must be orin, armv8, jetpack6-cuda or jetpack7-cuda, not '$target'"
        exit 2
        ;;
    esac
    if [[ $cuda_architectures ]]; then
        build=$work/$target gnu=aarch64-linux-gnu- sysroot=/usr/aarch64-linux-gnu
    else
        build=$work/cpu gnu=$work/toolchain/bin/aarch64-conda-linux-gnu-
        sysroot=$work/toolchain/aarch64-conda-linux-gnu/sysroot
    fi
    binary=$build/$triple/release/shortlist
}

# The newest version of a library, such as GLIBC, that a binary asks for. Empty if none.
newest_symbol() {
    "${gnu}readelf" --version-info "$2" | sed -n "s/.*Name: $1_\([0-9.]*\) .*/\1/p" | sort --version-sort | tail -n 1
}

# Asks one request away from the checkout and the user's settings. Its record must name the adapters of models/.
# Usage: expect_adapters WHAT COMMAND...
expect_adapters() {
    local folder answer file
    folder=$(mktemp -d)
    echo '[{"name": "lock_door", "description": "Lock the front door."}]' >"$folder/tools.json"
    answer=$(XDG_CONFIG_HOME=$folder XDG_STATE_HOME=$folder \
        "${@:2}" ask --json --fallback none --tools "$folder/tools.json" "Lock the front door.") || true
    rm -r "$folder"
    [[ $answer == '{"calls":[{"name":"lock_door"'* ]] || fail "$1 gave: $answer"
    for file in "$root"/models/*.{router.gguf,retriever.safetensors}; do
        [[ $answer == *"adapter\":\"$(sha256sum <"$file" | cut -c 1-12)\""* ]] || fail "$1 lacks ${file##*/}: $answer"
    done
    say "$1 answers with both adapters"
}
