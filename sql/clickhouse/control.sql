-- What all generations share. A generation is one whole set of tables, told apart by a suffix such as _g1.

-- Workers write the greatest number marked 'written', and readers read the greatest marked 'read'.
CREATE TABLE IF NOT EXISTS generations (
    number UInt32,
    mark LowCardinality(String)
) ENGINE = ReplacingMergeTree ORDER BY (number, mark)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

CREATE TABLE IF NOT EXISTS migrations (
    generation UInt32,
    version UInt32,
    -- Each 'table.column type' as the migration left it, which workers check at start.
    columns Array(String)
) ENGINE = ReplacingMergeTree ORDER BY (generation, version)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- Generations from this one on are spread over the shards of the named cluster.
CREATE TABLE IF NOT EXISTS clusters (
    first_generation UInt32,
    name String
) ENGINE = ReplacingMergeTree ORDER BY first_generation
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- The last event that `registry record` appended for each tenant. Kept apart from Postgres, it shows when
-- that was restored from a backup, after which recording would fork chains that other sites already have.
CREATE TABLE IF NOT EXISTS last_recorded (
    site_id String,
    tenant_id String,
    asset_id String,
    event_hash String,  -- Empty once its loss has been accepted.
    at DateTime64(9, 'UTC')
) ENGINE = ReplacingMergeTree(at) ORDER BY (site_id, tenant_id)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;
