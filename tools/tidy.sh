#!/usr/bin/env bash
# Runs clang-tidy on the C++ sources that the build in the given folder compiled, a folder at a time.
set -euo pipefail
sed -n 's/^ *"file": "\(.*\.c[px][px]\)",\{0,1\}$/\1/p' "$1/compile_commands.json" |
  grep -v -e /_deps/ -e /tests/ |
  xargs -d '\n' -P "$(nproc)" -n 1 clang-tidy --quiet -p "$1" \
    --extra-arg=-Wno-deprecated-declarations # libstdc++ 12's stable_sort trips it.
