#!/bin/sh
# Write a new password for each server to docker/.env, or to the file given. Never replaces one.
set -eu
file=${1:-$(dirname "$0")/.env}
if [ -e "$file" ]; then
    echo "Keeping the passwords in $file" >&2
    exit 0
fi
umask 077
for server in BROKER CLICKHOUSE POSTGRES; do
    echo "${server}_PASSWORD=$(od -An -N20 -tx1 /dev/urandom | tr -d ' \n')"
done > "$file"
