#!/bin/sh
# Run the tests against throwaway Redpanda, ClickHouse and Postgres containers. Arguments go to pytest.
set -eu
cd "$(dirname "$0")/.."
if ! docker compose version > /dev/null 2>&1; then
    echo "This needs Docker with the Compose plugin. \`make test\` needs neither." >&2
    exit 1
fi

# A project and ports of its own, so that a deployment on this machine is left alone.
compose() { docker compose --file docker/compose.yaml --project-name "stocktake-test-$$" "$@"; }
export BROKER_PORT=19192 CLICKHOUSE_PORT=19100 POSTGRES_PORT=15532
scratch=$(mktemp -d)
docker/passwords.sh "$scratch/env"
set -a
. "$scratch/env"
set +a
rm -r "$scratch"

trap 'compose down --volumes' EXIT
trap 'exit 130' INT TERM
compose up --detach --wait redpanda clickhouse postgres

export STOCKTAKE_TEST_BROKER="kafka://stocktake:$BROKER_PASSWORD@127.0.0.1:$BROKER_PORT"
export STOCKTAKE_TEST_CLICKHOUSE="clickhouse://stocktake:$CLICKHOUSE_PASSWORD@127.0.0.1:$CLICKHOUSE_PORT/stocktake"
export STOCKTAKE_TEST_POSTGRES="postgresql://stocktake:$POSTGRES_PASSWORD@127.0.0.1:$POSTGRES_PORT/stocktake"
unset STOCKTAKE_TEST_HOME
.venv/bin/pytest -m "not slow" "$@"
