-- A batch goes to the first three tables, and then to the rest in the order of this file, so whatever a
-- reader finds has all that it refers to.

-- Each distinct item of the whole fleet, without its time. Processes are left out.
CREATE TABLE IF NOT EXISTS catalog${g} (
    kind Enum8('operating_system' = 1, 'kernel' = 2, 'package' = 3, 'service' = 4,
        'network_interface' = 5, 'user' = 6, 'hardware' = 7, 'process' = 8),
    entry UInt64,  -- A hash of the fields.
    item_id FixedString(32) CODEC(NONE),
    -- The fields of every kind, shared by name. Those that a kind lacks stay empty.
    name String, version String, architecture String,
    manager String, source String, vendor String, size_bytes UInt64,
    build String, platform String, codename String, family String, release String,
    display_name String, state String, start_mode String, path String,
    mac String, addresses Array(String), mtu UInt32, type String,
    uid String, gid String, home String, shell String, groups Array(String),
    cpu_name String, cpu_cores UInt32, cpu_mhz UInt32, memory_total_bytes UInt64, serial String, model String,
    month Date  -- The last in which a record used it.
) ENGINE = ReplacingMergeTree(month) ORDER BY (kind, entry)
TTL month + INTERVAL 14 MONTH
SETTINGS index_granularity = 1024, fsync_after_insert = 1, fsync_part_directory = 1;

-- What each record held, as entries of the catalog, stored once for each month that repeats it.
-- Packages are cut into 64 buckets by the first six bits of item_id, so that a search reads only a few.
CREATE TABLE IF NOT EXISTS holdings${g} (
    tenant_id LowCardinality(String),
    agent_id LowCardinality(String),
    kind Enum8('operating_system' = 1, 'kernel' = 2, 'package' = 3, 'service' = 4,
        'network_interface' = 5, 'user' = 6, 'hardware' = 7, 'process' = 8),
    bucket UInt8,
    digest UInt64,
    month Date,
    entries Array(UInt64),  -- In the order of item_id and variant.
    times Array(Int64)  -- Each item's own time in nanoseconds, or 0.
) ENGINE = ReplacingMergeTree PARTITION BY month
ORDER BY (kind, bucket, tenant_id, agent_id, digest, month)  -- Without the month, FINAL would keep only one.
TTL month + INTERVAL 14 MONTH
SETTINGS index_granularity = 256, ttl_only_drop_parts = 1, fsync_after_insert = 1, fsync_part_directory = 1;

-- Not partitioned: rows of one key collapse only within a partition, and last_seen moves.
CREATE TABLE IF NOT EXISTS asset_inventory${g} (
    tenant_id LowCardinality(String),
    agent_id LowCardinality(String),
    kind Enum8('operating_system' = 1, 'kernel' = 2, 'package' = 3, 'service' = 4,
        'network_interface' = 5, 'user' = 6, 'hardware' = 7, 'process' = 8),
    item_id FixedString(32) CODEC(NONE),
    variant LowCardinality(String),  -- Empty, unless one record held several versions or names under this id.
    last_seen DateTime64(9, 'UTC'),
    position UInt64,  -- Rises along the topic, and so settles equal times.
    -- The fields of every kind, shared by name. Those that a kind lacks stay empty.
    name LowCardinality(String), version LowCardinality(String), architecture LowCardinality(String),
    manager LowCardinality(String), source LowCardinality(String), vendor LowCardinality(String), size_bytes UInt64,
    build String, platform String, codename String, family String, release String,
    display_name String, state String, start_mode String, path String,
    mac String, addresses Array(String), mtu UInt32, type String,
    uid String, gid String, home String, shell String, groups Array(String),
    cpu_name String, cpu_cores UInt32, cpu_mhz UInt32, memory_total_bytes UInt64, serial String, model String,
    pid UInt32, parent_pid UInt32, command_line String, user String,
    installed_at DateTime64(9, 'UTC'), last_login DateTime64(9, 'UTC'), started_at DateTime64(9, 'UTC'),
    recency Int128 MATERIALIZED bitShiftLeft(toInt128(toUnixTimestamp64Nano(last_seen)), 64) + position
) ENGINE = ReplacingMergeTree(recency) ORDER BY (tenant_id, agent_id, kind, item_id, variant)
TTL last_seen + toIntervalDay(if(kind = 'process', 30, 365))
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- One row for each record. The few deltas sort together, since every question about the fleet reads them.
CREATE TABLE IF NOT EXISTS asset_inventory_records${g} (
    tenant_id LowCardinality(String),
    agent_id LowCardinality(String),
    kind Enum8('operating_system' = 1, 'kernel' = 2, 'package' = 3, 'service' = 4,
        'network_interface' = 5, 'user' = 6, 'hardware' = 7, 'process' = 8),
    collected_at DateTime64(9, 'UTC'),
    position UInt64,
    mode Enum8('snapshot' = 1, 'delta' = 2),
    record_id String,
    items UInt32,  -- As listed, duplicates included.
    managers Array(String),  -- Of its packages, in lower case, so that a search can say what it covered.
    digest UInt64,  -- Names its holdings.
    month Date,
    partition UInt32,
    offset UInt64,
    received_at DateTime64(9, 'UTC'),  -- By the broker's clock, and before any redrive.
    appended_at DateTime64(9, 'UTC'),  -- At this offset, which tells a topic from one that was made anew.
    hostname LowCardinality(String), ip LowCardinality(String),
    os LowCardinality(String), architecture LowCardinality(String),
    collector LowCardinality(String), source LowCardinality(String), sequence UInt64,
    gateway LowCardinality(String), batch_id String,
    -- Lets `assets` say who each asset is and when it was heard, without reading a year of records.
    PROJECTION senders (
        SELECT tenant_id, agent_id, max(received_at), argMaxIf(
            (hostname, ip, os, architecture),
            bitShiftLeft(toInt128(toUnixTimestamp64Nano(collected_at)), 64) + position,
            notEmpty(concat(hostname, ip, os, architecture))
        ) GROUP BY tenant_id, agent_id
    )
) ENGINE = ReplacingMergeTree PARTITION BY month ORDER BY (mode, tenant_id, kind, agent_id, collected_at, position)
TTL month + INTERVAL 13 MONTH
SETTINGS index_granularity = 1024, ttl_only_drop_parts = 1, fsync_after_insert = 1, fsync_part_directory = 1,
    deduplicate_merge_projection_mode = 'rebuild', lightweight_mutation_projection_mode = 'rebuild';

-- The line. It has no TTL: outliving its items, it tells "unknown" from "has nothing".
CREATE TABLE IF NOT EXISTS asset_inventory_scans${g} (
    tenant_id LowCardinality(String),
    agent_id LowCardinality(String),
    kind Enum8('operating_system' = 1, 'kernel' = 2, 'package' = 3, 'service' = 4,
        'network_interface' = 5, 'user' = 6, 'hardware' = 7, 'process' = 8),
    scanned_at DateTime64(9, 'UTC'),
    position UInt64,
    record_id String,
    items UInt32,
    received_at DateTime64(9, 'UTC'),
    hostname LowCardinality(String),
    collector LowCardinality(String),
    recency Int128 MATERIALIZED bitShiftLeft(toInt128(toUnixTimestamp64Nano(scanned_at)), 64) + position
) ENGINE = ReplacingMergeTree(recency) ORDER BY (tenant_id, agent_id, kind)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;

-- How far these tables hold each partition of the topic. Every position is written in 64 copies, which
-- spread over any shards, so that one shard going back to a backup shows as the whole going back.
CREATE TABLE IF NOT EXISTS progress${g} (
    partition UInt32,
    copy UInt8,
    next_offset UInt64
) ENGINE = ReplacingMergeTree(next_offset) ORDER BY (partition, copy)
SETTINGS fsync_after_insert = 1, fsync_part_directory = 1;
