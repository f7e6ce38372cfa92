#!/bin/sh
# Runs a command with some files made unusable, in a mount namespace of its own: hide.sh 'PATTERN...' COMMAND...
set -eu
[ "$1" = --inside ] || exec unshare --map-current-user --keep-caps --mount "$0" --inside "$@"
for file in $2; do
  [ ! -e "$file" ] || mount --bind /dev/null "$file"
done
shift 2
exec setpriv --ambient-caps=-all "$@"
