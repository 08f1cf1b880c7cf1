-- The one definition of "current". It applies retention itself, so no answer waits for a merge or the TTL.
-- Scans come first because tables are read in the order written: the other way round, a host that is
-- being rescanned could show its new line with its old items, and so look empty.
CREATE OR REPLACE VIEW item_states${g} AS
SELECT
    * EXCEPT (line, newest),
    line AS scanned_at,  -- NULL if the kind was never fully scanned.
    last_seen >= ifNull(line, last_seen) AND recency >= ifNull(newest, recency) AS is_current
FROM (
    SELECT tenant_id, agent_id, kind, toNullable(max(scanned_at)) AS line
    FROM ${db}.asset_inventory_scans${g} GROUP BY tenant_id, agent_id, kind
) AS scans
RIGHT JOIN (
    -- A record lists every variant of an id that it names, so only the newest record's are current.
    -- A window would say that more simply, but no filter passes one, so each query would read every host.
    SELECT * FROM (
        SELECT tenant_id, agent_id, kind, item_id, toNullable(max(recency)) AS newest
        FROM ${db}.asset_inventory${g} GROUP BY tenant_id, agent_id, kind, item_id HAVING max(variant != '')
    ) AS ids_with_variants
    RIGHT JOIN (
        SELECT *, recency FROM ${db}.asset_inventory${g} FINAL
        WHERE last_seen >= now() - toIntervalDay(if(kind = 'process', 30, 365))
    ) AS kept USING (tenant_id, agent_id, kind, item_id)
) AS items USING (tenant_id, agent_id, kind);
