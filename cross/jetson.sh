# The settings for building on a Jetson itself. scripts/run sources it, after scripts/setup.
# shellcheck shell=bash disable=SC2154

# Adds the cuda feature to `cargo_flags`, and exports what its build needs. Elsewhere it does nothing.
# Usage: setup_jetson [ROOT]    ROOT stands for /, for a simulated board
setup_jetson() {
    local tree=${1:-} architecture
    local compatible=$tree/sys/firmware/devicetree/base/compatible cuda=${CUDA_HOME:-$tree/usr/local/cuda}
    [[ -r $compatible ]] || return 0
    case $(tr '\0' ' ' <"$compatible") in
    *nvidia,tegra194*) architecture=72 ;;
    *nvidia,tegra234*) architecture=87 ;;
    *nvidia,tegra264*) architecture=110 ;;
    *nvidia,tegra210* | *nvidia,tegra186*) fail "this board ends at JetPack 4, which is not supported" ;;
    *nvidia,tegra*) architecture=${CMAKE_CUDA_ARCHITECTURES:?this Jetson is unknown, so set it to its compute capability} ;;
    *) return 0 ;;
    esac
    limit_jobs "$tree"
    [[ ${SHORTLIST_DEVICE:-} != cpu ]] || return 0
    [[ -x $cuda/bin/nvcc ]] ||
        fail "there is no $cuda/bin/nvcc; run 'sudo apt-get install nvidia-jetpack', or set SHORTLIST_DEVICE=cpu to build without CUDA"
    setup_cmake_for_cuda
    # llama.cpp's own list is ten architectures long, and has no Jetson in it.
    export CMAKE_CUDA_ARCHITECTURES=$architecture CMAKE_CUDA_COMPILER=$cuda/bin/nvcc CUDA_LIBRARY_PATH=$cuda
    export CUDAToolkit_ROOT=$cuda
    cargo_flags+=(--features cuda)
}

# One nvcc can take 3 GB.
limit_jobs() {
    local jobs
    jobs=$(awk -v cores="$(nproc)" '/^MemTotal:/ { n = int($2 / 3400000); print (n < 1 ? 1 : n > cores ? cores : n) }' "$1/proc/meminfo")
    export CARGO_BUILD_JOBS=${CARGO_BUILD_JOBS:-$jobs} CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$jobs}
}

# JetPack 5 has CMake 3.16.
setup_cmake_for_cuda() {
    local venv=$root/target/cmake
    PATH=$venv/bin:$PATH
    printf '%s\n' 3.18 "$(cmake --version | awk 'NR == 1 { print $3 }')" | sort --version-sort --check=quiet && return
    say "CUDA needs CMake 3.18 or newer; installing one into $venv"
    python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
    python3 -m venv "$venv"
    "$venv/bin/pip" install --quiet --disable-pip-version-check --only-binary :all: 'cmake>=3.18,<4'
    hash -r
}
