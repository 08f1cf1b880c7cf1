-- This registry's name in the bundles it exports, and part of the id of each asset it records.
CREATE TABLE asset_registry_site (
    site_id text NOT NULL,
    only_row boolean PRIMARY KEY DEFAULT true CHECK (only_row)
);
INSERT INTO asset_registry_site (site_id) VALUES ('site-' || replace(gen_random_uuid()::text, '-', ''));

-- What is hashed is kept as it was hashed: jsonb respells numbers, and timestamptz drops a digit.
-- There is no index on event_hash. An event is found through its predecessor, which has only one child.
CREATE TABLE asset_registry_events (
    -- Counts a tenant's events from 1, without gaps. Appends hold the tenant's lock, so this is commit order.
    sequence bigint NOT NULL,
    -- Counts an asset's events from 1. The greatest is the head, whatever the times say.
    position integer NOT NULL,
    tombstone boolean NOT NULL,
    dialect text NOT NULL,
    tenant_id text COLLATE "C" NOT NULL,
    asset_id text COLLATE "C" NOT NULL,
    asset_type text NOT NULL,
    event_type text NOT NULL,
    occurred_at text NOT NULL,
    event_hash text COLLATE "C" NOT NULL,
    previous_event_hash text COLLATE "C",
    payload_hash text NOT NULL,
    merkle_leaf_hash text NOT NULL,
    payload bytea NOT NULL,
    external_id text,  -- From the payload, like tombstone, so that a listing need not read it.
    PRIMARY KEY (tenant_id, sequence),
    CONSTRAINT one_event_per_position UNIQUE (tenant_id, asset_id, position),
    CONSTRAINT only_the_first_has_no_predecessor CHECK ((position = 1) = (previous_event_hash IS NULL)),
    CONSTRAINT known_dialect CHECK (dialect IN ('default', 'relaxed', 'plain'))
);
CREATE UNIQUE INDEX no_fork ON asset_registry_events (previous_event_hash)
    WHERE previous_event_hash IS NOT NULL;

DO $$
BEGIN
    ALTER TABLE asset_registry_events ALTER payload SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    NULL;  -- A server built without lz4 keeps its slower default.
END $$;

CREATE FUNCTION asset_registry_refuse_change() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    RAISE EXCEPTION '% is append-only', TG_TABLE_NAME USING ERRCODE = 'restrict_violation';
END $$;
CREATE TRIGGER append_only BEFORE UPDATE OR DELETE OR TRUNCATE ON asset_registry_events
    FOR EACH STATEMENT EXECUTE FUNCTION asset_registry_refuse_change();

-- Every bundle applied here, so that one that never arrived can be named.
CREATE TABLE asset_registry_bundles (
    tenant_id text COLLATE "C" NOT NULL,
    bundle_hash text NOT NULL,
    previous_bundle_hash text,
    since_event_hash text,
    producer_id text NOT NULL,
    -- Its predecessor never came, but another bundle of the producer's carried that one's last event.
    gap_closed boolean NOT NULL DEFAULT false,
    applied_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (tenant_id, bundle_hash)
);

-- Every bundle exported from here, and where the next one starts.
CREATE TABLE asset_registry_exports (
    tenant_id text COLLATE "C" NOT NULL,
    bundle_hash text NOT NULL,
    last_sequence bigint NOT NULL,
    PRIMARY KEY (tenant_id, bundle_hash)
);

-- How far this store holds each partition of the bundle topic.
CREATE TABLE asset_registry_positions (
    partition integer PRIMARY KEY,
    next_offset bigint NOT NULL
);

-- What became of each bundle that was applied from the topic.
CREATE TABLE asset_registry_deliveries (
    partition integer NOT NULL,
    topic_offset bigint NOT NULL,
    bundle_hash text NOT NULL,
    appended integer NOT NULL,
    skipped integer NOT NULL,
    PRIMARY KEY (partition, topic_offset, bundle_hash)
);
