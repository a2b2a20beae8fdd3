#!/usr/bin/env bash
# Installs the last commit in each of the three ways on a bare Debian 12, and serves the demo's model.
#
#   sudo tests/deploy/bare.sh FOLDER
#
# It needs debootstrap, and what deploy/setup.sh installs. FOLDER takes 2 GB, and keeps the two
# systems for the next run. They share this machine's ccache and its Hugging Face cache. Every mount
# and process is in a namespace that ends with its step.
set -euo pipefail
(($# == 1)) || { echo "usage: $0 FOLDER" >&2; exit 2; }
((EUID == 0)) || { echo "$0: debootstrap and chroot need root" >&2; exit 2; }
mkdir -p "$1"
folder=$(realpath "$1")
cd "$(dirname "$0")/../.."

model=$(grep -oP '^model=\K.*' deploy/demo.sh)
hub=${HF_HUB_CACHE:-${HF_HOME:-$HOME/.cache/huggingface}/hub}
shared=$folder/shared

step() { printf '\n== [%d s] %s\n' $SECONDS "$*"; }

# These run inside a system.

# The environment /opt/NAME, with nothing in it but what pip is given.
install_into() {
  python3 -m venv --clear "/opt/$1"
  "/opt/$1/bin/pip" install -q "${@:2}"
}

# Leaves the daemon of /opt/NAME running.
serve_and_verify() {
  PATH=/opt/$1/bin:$PATH
  FD_ENABLE_RL=1 lockstepd --model "$model" --port 0 --http-port 0 2>/tmp/daemon.log &
  daemon=$!
  until LOCKSTEP_SERVER=$(grep -soP 'serving on \K\S+' /tmp/daemon.log); do
    kill -0 $daemon 2>/dev/null || { cat /tmp/daemon.log >&2; return 1; }
    sleep 0.2
  done
  export LOCKSTEP_SERVER
  readlink /proc/$daemon/exe | grep "^/opt/$1/"
  lockstep verify
}

stop() { kill "$daemon" && wait "$daemon"; }

# Passes if the command fails and says that.
refused() {
  if "${@:2}" &>/tmp/refusal.log; then echo "${*:2} did not fail" >&2; return 1; fi
  grep -F -- "$1" /tmp/refusal.log || { cat /tmp/refusal.log >&2; return 1; }
}

wheel_and_client() {
  if type -P cc c++ cmake; then echo "this system is not bare" >&2; return 1; fi
  install_into wheel /shared/dist/*.whl
  serve_and_verify wheel

  SKBUILD_BUILD_DIR=/tmp/build refused deploy/setup.sh install_into client /shared/source
  install_into client /shared/source/clients/python
  /opt/client/bin/python - <<'PYTHON'
import os, lockstep
with lockstep.Client(os.environ["LOCKSTEP_SERVER"]) as client:
    [sample] = client.generate("The capital of France is", temperature=0, max_tokens=8).completions
print("the client alone, version", lockstep.__version__, "got", repr(sample.text))
assert "Paris" in sample.text
PYTHON
  refused "client is installed" /opt/client/bin/lockstepd
  refused "client is installed" /opt/client/bin/python -c "import lockstep.torch"
  stop
}

git_url() {
  type -P git >/dev/null || { apt-get update -qq && apt-get install -y -qq git >/dev/null; }
  /shared/source/deploy/setup.sh
  install_into git "lockstep-rl @ git+file://localhost/shared/source"
  serve_and_verify git
  stop
}

# inside SYSTEM FUNCTION. Of this machine's environment, it gets only the way to the network, and the
# locale, which is part of ccache's key.
inside() {
  local root=$folder/$1 kept script
  cp /etc/resolv.conf "$root/etc"
  cp /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs"
  mapfile -t kept < <(env | grep -iE '^(https?_proxy|no_proxy|PIP_INDEX_URL|LANG|LC_\w+)=')
  script="$(declare -f install_into serve_and_verify stop refused "$2"); $2"
  # shellcheck disable=SC2016
  unshare --mount --pid --fork --kill-child --mount-proc="$root/proc" sh -ec '
    mount --mkdir --bind -o ro "$1" "$0/shared"
    mount --mkdir --bind -o ro "$2" "$0/root/.cache/huggingface/hub"
    mount --mkdir --bind "$3" "$0/root/.cache/ccache"
    shift 3
    exec chroot "$0" "$@"' "$root" "$shared" "$hub" "$(ccache --get-config cache_dir)" \
    env -i HOME=/root PATH=/usr/sbin:/usr/bin "${kept[@]}" model="$model" "${build_settings[@]}" \
    bash -euo pipefail -c "$script"
}

# With the compiler, the folder and the flags of tests/run.sh, ccache has the objects already.
build_settings=(CXX=c++ SKBUILD_BUILD_DIR=build "LOCKSTEP_WERROR=${LOCKSTEP_WERROR:-OFF}"
                "CCACHE_MAXSIZE=$(ccache --get-config max_size)")

step "Downloading $model"
deploy/setup.sh demo
.venv/bin/hf download "$model" --include '*.json' --include '*.safetensors'

if [[ ! -d $folder/builder ]]; then
  step "Making a Debian 12 with only python3-venv and ca-certificates, and a copy to build in"
  rm -rf "$folder/bare" "$folder/copy"
  debootstrap --variant=minbase --include=python3-venv,ca-certificates bookworm "$folder/bare" \
    >/dev/null
  cp -a "$folder/bare" "$folder/copy"
  mv "$folder/copy" "$folder/builder"
fi

step "Building the wheel of $(git describe --always) on this machine"
rm -rf "$shared"
git clone -q . "$shared/source"
if [[ -x .cuda/bin/nvcc ]]; then export CUDACXX=${CUDACXX:-$PWD/.cuda/bin/nvcc}; fi
env "${build_settings[@]}" \
  .venv/bin/pip wheel -q --no-deps --wheel-dir "$shared/dist" "git+file://$shared/source"
du -h "$shared"/dist/*

step "The wheel, and the client alone, with no compiler"
inside bare wheel_and_client

step "A git URL, after deploy/setup.sh"
inside builder git_url

step "All three passed"
