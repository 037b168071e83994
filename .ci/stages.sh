# shellcheck shell=bash
# What the scripts in .ci share. A stage is a function named stage_NAME.

MAKEFLAGS="--no-print-directory --keep-going -j${BUILD_JOBS:-$(nproc)}"
export MAKEFLAGS
# With these, a clone in another folder finds what an earlier run compiled.
export PATH=/usr/lib/ccache:$PATH CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1

# Installs what quickstart does, ccache, and the given packages.
install_packages() {
  local as_root=() states
  ./quickstart packages
  states=$(dpkg-query --show --showformat='${db:Status-Status}\n' ccache "$@" 2>&1) || true
  grep -qvx installed <<<"$states" || return 0
  ((EUID == 0)) || as_root=(sudo)
  "${as_root[@]}" apt-get -qq update || true # One unreachable source need not stop the rest.
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get -qq install --no-install-recommends ccache "$@"
}

# configure_in FOLDER OPTION...
configure_in() {
  local folder=$1
  shift
  [[ -x configure ]] || ./autogen.sh
  mkdir -p "$folder"
  (cd "$folder" && ../configure --quiet --enable-werror "$@")
}

# with_makefiles FOLDER 'MAKEFILE...' COMMAND...
# While the command runs, make in that folder reads those files in place of its Makefile.
with_makefiles() {
  local status=0
  mkdir -p "$1"
  echo "include $2" >"$1/GNUmakefile"
  "${@:3}" || status=$?
  rm "$1/GNUmakefile"
  return $status
}

# make_with_clang FOLDER TARGET OPTIMISATION OPTION...
# Fortran is left out, because gfortran's sanitizers cannot share a process with clang's. To save
# time, each folder of the library is compiled as one file, and the common headers are precompiled.
# -fPIC lets programs use those too, and every object then refers to Boost.Test. C programs need the
# sanitizers' C++ runtime.
make_with_clang() {
  local folder=$1 target=$2 flags="$3 -gline-tables-only -fPIC"
  shift 3
  configure_in "$folder" "$@" --disable-static --disable-fortran CC=clang-19 CXX=clang++-19 \
    CFLAGS="$flags" CXXFLAGS="$flags" LDFLAGS=-fsanitize-link-c++-runtime \
    LIBS='-lboost_unit_test_framework -lstdc++'
  cp -p .ci/precompiled.hpp "$folder"
  echo 'include ../.ci/unity.mk ../.ci/quick-tests.mk' >"$folder/GNUmakefile"
  rm -f "$folder/precompiled.hpp.pch"
  # shellcheck disable=SC2016 # make expands it.
  make -C "$folder" precompiled.hpp.pch \
    --eval='%.hpp.pch: ; @CCACHE_DISABLE=1 $(CXXCOMPILE) -fpch-instantiate-templates $*.hpp -o $@'
  make -C "$folder" "$target" CXXFLAGS="$flags --include=precompiled.hpp"
}

# choose_stages 'ALL STAGES' [STAGE...]
choose_stages() {
  local known=$1 stage
  shift
  read -ra stages <<<"${*:-$known}"
  for stage in "${stages[@]}"; do
    [[ " $known " == *" $stage "* ]] || { sed -n '2,/^[^#]/s/^# \?//p' ".ci/${0##*/}" >&2 && exit 2; }
  done
}

# Runs the chosen stages, and adds up the tallies that they end with. A stage that has none counts
# as one test, and so does one that fails with no failed test to show for it.
run_stages() {
  local stage status start passed failed skipped total=(0 0 0) report=() log
  log=$(mktemp)
  for stage in "${stages[@]}"; do
    printf '\n==== %s\n' "$stage"
    start=$SECONDS
    # Testing the pipeline's status with `if` or `||` would turn -e off inside the stage.
    set +e
    (set -e && "stage_$stage") 2>&1 | tee "$log"
    status=$?
    set -e
    read -r passed _ failed _ skipped _ < <(
      echo "$((status == 0)) passed, 0 failed, 0 skipped" | cat - "$log" |
        grep -aE '^[0-9]+ passed, [0-9]+ failed, [0-9]+ skipped$' | tail -n 1
    )
    ((status == 0 || failed > 0)) || failed=1
    total=($((total[0] + passed)) $((total[1] + failed)) $((total[2] + skipped)))
    report+=("$(printf '%-4s %-10s %5d s' "$( ((failed)) && echo FAIL || echo ok)" "$stage" $((SECONDS - start)))")
  done
  rm "$log"
  printf '%s\n' '' "${report[@]}"
  printf '%d passed, %d failed, %d skipped\n' "${total[@]}"
  ((total[1] == 0))
}
