-- The names that people query. Each reads one generation, so replacing it never gives a mixed answer.

CREATE OR REPLACE VIEW asset_inventory AS
SELECT * REPLACE (lower(hex(item_id)) AS item_id) FROM ${db}.asset_inventory${g} FINAL;

CREATE OR REPLACE VIEW asset_inventory_scans AS SELECT * FROM ${db}.asset_inventory_scans${g} FINAL;

CREATE OR REPLACE VIEW asset_inventory_records AS SELECT * FROM ${db}.asset_inventory_records${g} FINAL;

CREATE OR REPLACE VIEW current_items AS
SELECT * EXCEPT (position, recency, is_current) REPLACE (lower(hex(item_id)) AS item_id)
FROM ${db}.item_states${g} WHERE is_current;

CREATE OR REPLACE VIEW current_operating_systems AS
SELECT tenant_id, agent_id, name, version, build, platform, codename, family,
    last_seen, scanned_at
FROM ${db}.current_items WHERE kind = 'operating_system';

CREATE OR REPLACE VIEW current_kernels AS
SELECT tenant_id, agent_id, name, release, version, architecture,
    last_seen, scanned_at
FROM ${db}.current_items WHERE kind = 'kernel';

CREATE OR REPLACE VIEW current_packages AS
SELECT tenant_id, agent_id, name, version, architecture, manager, source, vendor, size_bytes,
    nullIf(installed_at, toDateTime64(0, 9, 'UTC')) AS installed_at,
    last_seen, scanned_at
FROM ${db}.current_items WHERE kind = 'package';

CREATE OR REPLACE VIEW current_services AS
SELECT tenant_id, agent_id, name, display_name, state, start_mode, path,
    last_seen, scanned_at
FROM ${db}.current_items WHERE kind = 'service';

CREATE OR REPLACE VIEW current_network_interfaces AS
SELECT tenant_id, agent_id, name, mac, addresses, state, mtu, type,
    last_seen, scanned_at
FROM ${db}.current_items WHERE kind = 'network_interface';

CREATE OR REPLACE VIEW current_users AS
SELECT tenant_id, agent_id, name, uid, gid, home, shell, groups,
    nullIf(last_login, toDateTime64(0, 9, 'UTC')) AS last_login,
    last_seen, scanned_at
FROM ${db}.current_items WHERE kind = 'user';

CREATE OR REPLACE VIEW current_hardware AS
SELECT tenant_id, agent_id, cpu_name, cpu_cores, cpu_mhz, memory_total_bytes, serial, vendor, model,
    last_seen, scanned_at
FROM ${db}.current_items WHERE kind = 'hardware';

CREATE OR REPLACE VIEW current_processes AS
SELECT tenant_id, agent_id, pid, parent_pid, name, path, command_line, user,
    nullIf(started_at, toDateTime64(0, 9, 'UTC')) AS started_at,
    last_seen, scanned_at
FROM ${db}.current_items WHERE kind = 'process';
