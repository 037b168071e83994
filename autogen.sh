#!/bin/sh
# Makes ./configure in a git checkout. A release tarball already has it.
set -eu
cd "$(dirname "$0")"
for tool in autoconf automake libtoolize pkg-config; do
  if ! command -v "$tool" >/dev/null; then
    echo "autogen.sh: $tool is missing. On Debian: apt install autoconf automake libtool pkgconf" >&2
    exit 1
  fi
done
exec autoreconf --install
