#!/usr/bin/env bash
# Packs what tests/gpu.sh needs into a folder that runs on any host with a driver, Python 3.11, and C
# and C++ runtimes as new as the ones that built it.
#
#   tests/bundle.sh [FOLDER]     after tests/run.sh; the default is build/gpu-bundle
#
# The programs are in two archives, each laid out as a build folder is. A GPU needs programs.tar.gz.
# emulator.tar.gz is for a rehearsal, and for one step that is skipped without it.
set -euo pipefail
source=$(realpath "$(dirname "$0")/..")
build=$(realpath -m "${LOCKSTEP_BUILD_DIR:-$source/build}")
bundle=$(realpath -m "${1:-$build/gpu-bundle}")
fail() { echo "bundle.sh: $*" >&2; exit 2; }

if [[ -e $bundle/gpu.sh && -e $bundle/tests/bench/gpu_targets.py ]]; then
  rm -rf "${bundle:?}"/{bin,lib,python,tests} # an earlier bundle, perhaps unpacked
elif [[ -d $bundle && -n $(ls -A "$bundle") ]]; then
  fail "$bundle is neither empty nor a bundle"
fi
stage=$(mktemp -d)
trap 'rm -rf "$stage"' EXIT

# add ARCHIVE FILE...: files of the build, which will find their libraries in lib/ wherever they are.
add() {
  local root=$stage/$1 file copy
  for file in "${@:2}"; do
    [[ -e $build/$file ]] || fail "there is no $build/$file; run tests/run.sh first"
    copy=$root/${file/#tests\/bin/bin}
    mkdir -p "${copy%/*}" "$root/lib"
    strip -o "$copy" "$build/$file"
    # An RPATH, unlike a RUNPATH, also serves the libraries' own dependencies.
    patchelf --force-rpath --set-rpath \
      "\$ORIGIN/$(realpath --relative-to "${copy%/*}" "$root/lib")" "$copy"
    # The C and C++ runtimes must be the host's, since its driver is built against them.
    ldd "$build/$file" | grep -oP '=> \K/.+(?= \(0x)' |
      grep -vE '/lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+)\.so' | while read -r library; do
        [[ -e $stage/programs/lib/${library##*/} ]] || cp -L "$library" "$root/lib"
      done
  done
}

add programs bin/{lockstepd,lockstep} tests/bin/cuda_conformance_test \
  python/lockstep/lib/liblockstep.so
tar -C "$build" --dereference --exclude=__pycache__ --exclude=liblockstep.so -c python/lockstep |
  tar -C "$stage/programs" -x
add emulator bin/lockstepd-emulated tests/bin/emulated_conformance_test \
  tests/lib/liblockstep-emulated.so

mkdir -p "$bundle"
cd "$source"
cp tests/gpu.sh "$bundle"
cp --parents tests/{families,gpu}/*.py tests/{harness/daemon,e2e/checkpoints}.py \
  tests/python/{equality,gradients,cuda_stand_ins}.py \
  tests/golden/{check.py,models.py,hashes.json} \
  tests/bench/{shape,loads,gpu_targets,exact,exactness_price,memory,training,gpu_training}.py \
  tests/bench/{gpu_update,layouts}.py tests/bench/qwen3-30b-a3b/config.json "$bundle"
touch "$bundle/tests/__init__.py" # Otherwise any installed package of that name would hide it.
git describe --always --dirty >"$bundle/commit.txt" 2>/dev/null || echo unknown >"$bundle/commit.txt"
for archive in programs emulator; do
  (cd "$stage/$archive" && tar -czf "$bundle/$archive.tar.gz" -- *)
done

echo "$bundle: $(du -sm "$bundle" | cut -f1) MB. Copy it to the GPU machine and run its gpu.sh."
