"""Tell which of osquery's tables a query read from its columns alone, since its name is the user's."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from stocktake.inventory import kinds
from stocktake.inventory.kinds import Kind
from stocktake.sources.osquery import rows

_ANY_TABLE = frozenset({"pid_with_namespace", "mount_namespace_id"})


@dataclass(frozen=True, eq=False)
class Table:
    """Each list of columns is one text, with spaces between the names."""

    kind: Kind
    read: Callable[[rows.Row], rows.Found]
    needs: str  # All of these,
    marks: str  # and one of these, make it this table.
    reads: str  # What `read` uses beside `needs`.
    others: str = ""
    install_time: str = ""  # Read apart, since it differs on every host while the rest of a row repeats.
    strangers: int = 2  # How many columns of a join or an alias may come along.
    may_be_empty: bool = False  # Elsewhere no rows means that the table failed, as when dpkg is locked.

    @property
    def name(self) -> str:
        return self.read.__name__

    @property
    def columns(self) -> frozenset[str]:
        return _ANY_TABLE | set(f"{self.needs} {self.reads} {self.others}".split())

    def count_strangers(self, columns: frozenset[str]) -> int | None:
        """Return how many of the columns are not this table's, or None if it is not this table."""
        strangers = len(columns - self.columns)
        fits = columns.issuperset(self.needs.split()) and not columns.isdisjoint(self.marks.split())
        return strangers if fits and strangers <= self.strangers else None


_TABLES = (
    Table(
        kinds.OPERATING_SYSTEM,
        rows.os_version,
        needs="name",
        marks="platform platform_like codename major",
        reads="version major minor build platform platform_like codename",
        others="patch arch extra install_date revision",
        strangers=0,
    ),
    Table(
        kinds.KERNEL,
        rows.kernel_info,
        needs="version",
        marks="arguments device",
        reads="path arguments",
        others="device md5",
        strangers=0,
    ),
    Table(
        kinds.HARDWARE,
        rows.system_info,
        needs="",
        marks="cpu_brand physical_memory hardware_vendor hardware_model",
        reads="cpu_brand cpu_physical_cores cpu_logical_cores physical_memory hardware_serial "
        "hardware_vendor hardware_model",
        others="hostname uuid cpu_type cpu_subtype cpu_sockets cpu_microcode hardware_version board_vendor "
        "board_model board_version board_serial computer_name local_hostname emulated_cpu_type",
    ),
    Table(
        kinds.PACKAGE,
        rows.deb_packages,
        needs="name version",
        marks="revision maintainer admindir section priority status",
        reads="arch source size status maintainer",
        others="revision section priority admindir",
        strangers=1,
    ),
    Table(
        kinds.PACKAGE,
        rows.rpm_packages,
        needs="name version",
        marks="release",
        reads="release epoch arch source size vendor",
        others="install_time sha1 package_group",
        install_time="install_time",
    ),
    Table(
        kinds.PACKAGE,
        rows.python_packages,
        needs="name version",
        marks="summary directory",
        reads="author path directory",
        others="summary license uid username",
        strangers=1,
        may_be_empty=True,
    ),
    Table(
        kinds.PACKAGE,
        rows.npm_packages,
        needs="name version",
        marks="homepage depth directory",
        reads="author",
        others="description license homepage path directory depth max_depth",
        strangers=0,
        may_be_empty=True,
    ),
    Table(
        kinds.PACKAGE,
        rows.homebrew_packages,
        needs="name version",
        marks="prefix auto_updates app_name type",
        reads="",
        others="path type prefix auto_updates app_name",
        strangers=0,
        may_be_empty=True,
    ),
    Table(
        kinds.PACKAGE,
        rows.portage_packages,
        needs="package version",
        marks="slot eapi world",
        reads="",
        others="slot build_time repository eapi size world",
    ),
    Table(
        kinds.PACKAGE,
        rows.apps,
        needs="",
        marks="bundle_short_version bundle_version",
        reads="name bundle_name bundle_identifier bundle_short_version bundle_version",
        others="path bundle_executable bundle_package_type environment element compiler development_region "
        "display_name info_string minimum_system_version category applescript_enabled copyright "
        "last_opened_time",
    ),
    Table(
        kinds.PACKAGE,
        rows.programs,
        needs="name version",
        marks="publisher install_location identifying_number uninstall_string install_date",
        reads="publisher install_date",
        others="install_location install_source language uninstall_string identifying_number "
        "package_family_name upgrade_code",
        strangers=1,
    ),
    Table(
        kinds.SERVICE,
        rows.systemd_units,
        needs="id",
        marks="active_state load_state sub_state unit_file_state",
        reads="description load_state active_state unit_file_state fragment_path",
        others="sub_state following object_path job_id job_type job_path user source_path",
    ),
    Table(
        kinds.SERVICE,
        rows.services,
        needs="name",
        marks="start_type service_type display_name",
        reads="display_name status start_type path",
        others="service_type pid win32_exit_code service_exit_code module_path description user_account",
        strangers=0,
    ),
    Table(
        kinds.SERVICE,
        rows.launchd,
        needs="label",
        marks="run_at_load keep_alive program program_arguments",
        reads="name path run_at_load disabled",
        others="program keep_alive on_demand username groupname stdout_path stderr_path start_interval "
        "program_arguments watch_paths queue_directories inetd_compatibility start_on_mount root_directory "
        "working_directory process_type",
    ),
    Table(
        kinds.NETWORK_INTERFACE,
        rows.interfaces,
        needs="interface",
        marks="mac mtu address",
        reads="mac type mtu flags connection_status address mask",
        others="metric ipackets opackets ibytes obytes ierrors oerrors idrops odrops collisions last_change "
        "link_speed pci_slot friendly_name description manufacturer connection_id enabled physical_adapter "
        "speed service dhcp_enabled dhcp_lease_expires dhcp_lease_obtained dhcp_server dns_domain "
        "dns_domain_suffix_search_order dns_host_name dns_server_search_order broadcast point_to_point",
        strangers=0,
    ),
    Table(
        kinds.USER,
        rows.users,
        needs="username",
        marks="uid uuid",
        reads="uid gid uuid directory shell groupname",
        others="uid_signed gid_signed description type is_hidden include_remote",
        strangers=0,
    ),
    Table(
        kinds.PROCESS,
        rows.processes,
        needs="pid",
        marks="name path",
        reads="name path cmdline parent uid username start_time",
        others="state cwd root gid euid egid suid sgid on_disk wired_size resident_size total_size user_time "
        "system_time disk_bytes_read disk_bytes_written pgroup threads nice elevated_token secure_process "
        "protection_type virtual_process elapsed_time handle_count percent_processor_time upid uppid "
        "cpu_type cpu_subtype translated cgroup_path is_elevated_token phys_footprint",
        strangers=0,
    ),
)
TABLES = {table.name: table for table in _TABLES}

# arp_cache has address, mac and interface too, but they are the neighbours'.
_ARP_CACHE = frozenset({"address", "mac", "interface", "permanent"})


@lru_cache(maxsize=1024)
def recognise(names: tuple[str, ...]) -> Table | None:
    """Return the one table that fits the columns best. Where two fit alike, a guess could mislabel."""
    columns = frozenset(names)
    if {"address", "mac"} <= columns <= _ARP_CACHE:
        return None
    fits = {table: count for table in _TABLES if (count := table.count_strangers(columns)) is not None}
    best = [table for table, count in fits.items() if count == min(fits.values())]
    return best[0] if len(best) == 1 else None


@lru_cache(maxsize=1024)
def may_be_system_packages(names: tuple[str, ...]) -> bool:
    """Whether columns that were not recognised could still be dpkg's or rpm's."""
    return any(
        {"name", "version"} <= set(names) <= TABLES[name].columns for name in ("deb_packages", "rpm_packages")
    )
