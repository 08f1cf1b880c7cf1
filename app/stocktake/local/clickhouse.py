"""A ClickHouse server on loopback: the engine in the chdb-core wheel, told to listen."""

import hashlib
from importlib import metadata
from pathlib import Path

from stocktake.local.children import Child
from stocktake.local.home import DATABASE, HOST, USER, write_private
from stocktake.local.processes import PYTHON, Launch

# The engine serves only while a query of its own runs, so that query never ends.
_SERVE = """\
import sys, chdb
forever = "SELECT sum(sleepEachRow(1)) FROM numbers(1e12) SETTINGS max_block_size=1"
chdb._chdb.query(f"SYSTEM START LISTEN TCP; {forever}", "CSV", path=sys.argv[1])"""

# The stock 16 merge threads would crowd out the workers on a small machine. The three
# thresholds count free slots in that pool, so they shrink with it.
_CONFIG = """\
<clickhouse>
  <listen_host>{host}</listen_host>
  <tcp_port>{port}</tcp_port>
  <users_config>users.xml</users_config>
  <timezone>UTC</timezone>
  <logger><console>1</console></logger>
  <log-level>warning</log-level>
  <max_server_memory_usage_to_ram_ratio>0.6</max_server_memory_usage_to_ram_ratio>
  <mark_cache_size>268435456</mark_cache_size>
  <database_atomic_delay_before_drop_table_sec>10</database_atomic_delay_before_drop_table_sec>
  <max_table_size_to_drop>0</max_table_size_to_drop>
  <background_pool_size>4</background_pool_size>
  <background_schedule_pool_size>16</background_schedule_pool_size>
  <merge_tree>
    <number_of_free_entries_in_pool_to_lower_max_size_of_merge>2</number_of_free_entries_in_pool_to_lower_max_size_of_merge>
    <number_of_free_entries_in_pool_to_execute_mutation>2</number_of_free_entries_in_pool_to_execute_mutation>
    <number_of_free_entries_in_pool_to_execute_optimize_entire_partition>2</number_of_free_entries_in_pool_to_execute_optimize_entire_partition>
  </merge_tree>
  {extra}
</clickhouse>
"""

# The engine runs its own query as `default`, which can have no password. So that user may only
# open the port, and run one query at a time, which the endless one always is.
_USERS = """\
<clickhouse>
  <profiles>
    <default/>
    <serving>
      <max_concurrent_queries_for_user>1</max_concurrent_queries_for_user>
      <constraints><max_concurrent_queries_for_user><const/></max_concurrent_queries_for_user></constraints>
    </serving>
  </profiles>
  <quotas><default/></quotas>
  <users>
    <default>
      <password/>
      <profile>serving</profile>
      <networks><ip>{host}</ip></networks>
      <grants><query>GRANT SYSTEM LISTEN ON *.*</query></grants>
    </default>
    <{user}>
      <password_sha256_hex>{digest}</password_sha256_hex>
      <networks><ip>{host}</ip></networks>
      <access_management>1</access_management>
    </{user}>
  </users>
</clickhouse>
"""


def major_version() -> int:
    return int(metadata.version("chdb-core").split(".")[0])


def url(port: int, password: str) -> str:
    return f"clickhouse://{USER}:{password}@{HOST}:{port}/{DATABASE}"


def prepare(directory: Path, port: int, password: str, extra_config: str = "") -> Child:
    """Write the server's settings. `extra_config` is XML for the top level of config.xml."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    digest = hashlib.sha256(password.encode()).hexdigest()
    write_private(directory / "config.xml", _CONFIG.format(host=HOST, port=port, extra=extra_config))
    write_private(directory / "users.xml", _USERS.format(host=HOST, user=USER, digest=digest))
    # With a relative path, syncing a part's directory fails.
    launch = Launch([*PYTHON, "-c", _SERVE, str(directory.absolute() / "data")], str(directory))
    return Child("clickhouse", launch, port, f"clickhouse://{HOST}:{port}")
