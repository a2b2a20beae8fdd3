#!/usr/bin/env bash
# Installs what is missing on Debian 12 or Ubuntu 24.04. Safe to run again.
#
#   deploy/setup.sh [demo] [test] [lint] [deb] [sanitize] [--build-only]
#
# With no argument: what it takes to build. Each argument adds what that job needs; Python packages
# go into .venv. LOCKSTEP_CUDA=ON gets nvcc, cuBLASLt and NCCL even without an NVIDIA GPU, and OFF
# never does.
# --build-only stops before the Python packages and grpcurl, which no build needs.
set -euo pipefail
cd "$(dirname "$0")/.."

say() { echo "setup: $*" >&2; }
fail() { say "$@"; exit 1; }

packages=(
  g++ cmake ninja-build ccache pkgconf
  libgrpc++-dev protobuf-compiler-grpc protobuf-compiler libprotobuf-dev grpc-proto libabsl-dev
  libhwy-dev nlohmann-json3-dev libcli11-dev libspdlog-dev libonig-dev libutf8proc-dev
  librandom123-dev libboost-dev libssl-dev prometheus-cpp-dev libxxhash-dev libgloo-dev
  libzstd-dev zlib1g-dev
)
for job in "$@"; do
  case $job in
    --build-only) ;;
    demo) packages+=(python3-venv ca-certificates) ;;
    test) packages+=(python3-venv ca-certificates libgtest-dev libgmock-dev libbenchmark-dev
                     libboost-context-dev git patchelf dpkg-dev file curl iproute2 procps) ;;
    lint) packages+=(python3-venv ca-certificates git clang-format-19 clang-tidy-22 shellcheck) ;;
    deb) packages+=(dpkg-dev file) ;;
    sanitize) packages+=(clang-19 libclang-rt-19-dev llvm-19) ;;
    *) fail "unknown job '$job'; expected demo, test, lint, deb or sanitize" ;;
  esac
done

install_packages() {
  command -v apt-get >/dev/null ||
    fail "this script needs apt. Install the equivalents of these, then use CMake: ${packages[*]}"
  local missing=() package as_root=()
  for package in "${packages[@]}"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  if ((EUID != 0)); then
    command -v sudo >/dev/null || fail "as root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

find_conda() { command -v micromamba || command -v mamba || command -v conda; }

# Prints the path of nvcc. cmake/cuda.cmake looks in the same places, and wants the same release.
recent_nvcc() {
  local places=${CUDA_HOME:-.cuda}/bin:${CUDA_PATH:-.cuda}/bin:/usr/local/cuda/bin nvcc release
  nvcc=$(PATH=$PWD/.cuda/bin:$PATH:$places command -v "${CUDACXX:-nvcc}") &&
    release=$("$nvcc" --version 2>/dev/null | grep -oP 'release \K[0-9.]+') &&
    dpkg --compare-versions "$release" ge 12.4 && echo "$nvcc"
}

# Prints what keeps the CUDA backend from being built whole, or nothing. NVIDIA's toolkit comes
# without NCCL, and conda keeps NCCL where nvcc does not look.
cuda_obstacle() {
  local nvcc header absent=()
  nvcc=$(recent_nvcc) || { echo "there is no nvcc of release 12.4 or later"; return; }
  for header in cublasLt.h nccl.h; do
    "$nvcc" -E -x c++ -I "${nvcc%/*}/../include" -include $header /dev/null &>/dev/null ||
      absent+=("$header")
  done
  ((${#absent[@]} == 0)) || echo "the toolkit of $nvcc has no ${absent[0]}${absent[1]:+ or ${absent[1]}}"
}

install_cuda() {
  local wanted=${LOCKSTEP_CUDA:-AUTO} obstacle driver version=13.0 verb=create conda
  [[ $wanted != OFF ]] || return 0
  obstacle=$(cuda_obstacle)
  [[ -n $obstacle ]] || return 0
  driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | head -n 1) ||
    driver=
  if [[ $wanted != ON ]] && ! deploy/has-nvidia-gpu.sh && ! recent_nvcc >/dev/null; then
    say "no NVIDIA GPU and no recent nvcc: the daemon will be CPU-only (LOCKSTEP_CUDA=ON gets nvcc)"
    return 0
  fi
  # CUDA 13 needs a driver from 580 on.
  if [[ -n $driver ]] && ((${driver%%.*} < 580)); then version=12.9; fi
  if [[ -d .cuda/conda-meta ]]; then verb=install; fi
  local recipe=("$verb" -y -q -p "$PWD/.cuda" --override-channels -c conda-forge
                "cuda-version=$version" cuda-nvcc-impl cuda-cudart-static libcublas-dev nccl)
  local remedy="install micromamba, mamba or conda, and this script will run: micromamba ${recipe[*]}"
  if [[ -n ${CUDACXX:-} ]]; then
    remedy="unset CUDACXX, so that this script can install a toolkit from conda-forge into .cuda"
  elif conda=$(find_conda); then
    say "$obstacle: installing CUDA $version, cuBLASLt and NCCL from conda-forge into .cuda (about 1 GB)"
    "$conda" "${recipe[@]}" >/dev/null
    obstacle=$(cuda_obstacle)
    if [[ -z $obstacle ]]; then
      say "builds of this checkout find it. For pip with a git URL, set CUDACXX=$PWD/.cuda/bin/nvcc"
      return 0
    fi
    remedy="remove .cuda, so that this script installs it afresh"
  fi
  fail "the CUDA backend needs nvcc, cuBLASLt and NCCL, but $obstacle.
Do one of these, then run this again:
  - $remedy
  - install NVIDIA's packages cuda-toolkit-${version/./-} and libnccl-dev, and put nvcc on PATH
  - set LOCKSTEP_CUDA=OFF to build for the CPU alone"
}

# Neither Debian 12 nor Ubuntu 24.04 has it. One test needs it, and is skipped without it.
install_grpcurl() {
  local conda
  if [[ -x .tools/bin/grpcurl ]] || command -v grpcurl >/dev/null; then return 0; fi
  if conda=$(find_conda); then
    say "installing grpcurl from conda-forge into .tools"
    "$conda" create -y -q -p "$PWD/.tools" --override-channels -c conda-forge grpcurl >/dev/null &&
      return 0
  fi
  say "no grpcurl, so its test will be skipped (micromamba, mamba or conda would get it)"
}

install_python() {
  local job stamp wanted
  wanted=$(sha256sum <pyproject.toml)
  for job in "$@"; do
    [[ $job != deb && $job != sanitize ]] || continue # They have no Python packages.
    stamp=.venv/lockstep-$job.stamp
    [[ $(cat "$stamp" 2>/dev/null) != "$wanted" ]] || continue
    say "installing the Python packages for '$job' into .venv"
    [[ -x .venv/bin/pip ]] || /usr/bin/python3 -m venv .venv
    .venv/bin/python -m pip install -q 'pip>=25.1' # for --group
    .venv/bin/python -m pip install -q --no-compile --group "$job"
    echo "$wanted" >"$stamp"
  done
}

install_packages
install_cuda
if [[ " $* " == *" --build-only "* ]]; then exit 0; fi
install_python "$@"
if [[ " $* " == *" test "* ]]; then install_grpcurl; fi
