"""One Kafka node on loopback, with a password and a sync on every write."""

import secrets
import shutil
from pathlib import Path

from stocktake.local.children import Child
from stocktake.local.home import HOST, USER, write_private
from stocktake.local.processes import Launch

# The serial collector starts soonest and costs least on a heap that holds little but passing requests.
_JVM_OPTIONS = ["-Xms128m", "-Xmx1g", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-XX:+ExitOnOutOfMemoryError"]
_LOGGING = """\
appender.out.type=Console
appender.out.name=out
appender.out.layout.type=PatternLayout
appender.out.layout.pattern=%d %p %m (%c{1})%n
rootLogger.level=WARN
rootLogger.appenderRef.out.ref=out
"""


def url(port: int, password: str) -> str:
    return f"kafka://{USER}:{password}@{HOST}:{port}"


def prepare(
    directory: Path,
    java: Path,
    jars: Path,
    port: int,
    controller_port: int,
    password: str,
    extra_config: dict[str, str] | None = None,
) -> Child:
    """Write the node's settings, and format its storage if it has none."""
    login = (
        "org.apache.kafka.common.security.plain.PlainLoginModule required "
        f'username="{USER}" password="{password}" user_{USER}="{password}";'
    )
    settings = {
        "process.roles": "broker,controller",
        "node.id": 1,
        "controller.quorum.voters": f"1@{HOST}:{controller_port}",
        "controller.listener.names": "CONTROLLER",
        "inter.broker.listener.name": "CLIENT",
        "listeners": f"CLIENT://{HOST}:{port},CONTROLLER://{HOST}:{controller_port}",
        "listener.security.protocol.map": "CLIENT:SASL_PLAINTEXT,CONTROLLER:SASL_PLAINTEXT",
        "sasl.enabled.mechanisms": "PLAIN",
        "sasl.mechanism.inter.broker.protocol": "PLAIN",
        "sasl.mechanism.controller.protocol": "PLAIN",
        "listener.name.client.plain.sasl.jaas.config": login,
        "listener.name.controller.plain.sasl.jaas.config": login,
        "log.dirs": "data",
        "log.flush.interval.messages": 1,
        "log.cleaner.dedupe.buffer.size": 8 << 20,
        "auto.create.topics.enable": "false",
        "offsets.topic.replication.factor": 1,
        "offsets.topic.num.partitions": 1,
        "offsets.retention.minutes": 10 * 365 * 24 * 60,  # A stack may be down for months.
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        "transaction.state.log.num.partitions": 1,
        "group.initial.rebalance.delay.ms": 0,
        # After a kill, the node must wait out its own last session.
        "broker.session.timeout.ms": 3000,
        "broker.heartbeat.interval.ms": 500,
        # The kernel sizes socket buffers better than the fixed 100 KiB does for large scans.
        "socket.send.buffer.bytes": -1,
        "socket.receive.buffer.bytes": -1,
    } | (extra_config or {})
    directory.mkdir(mode=0o700, exist_ok=True)
    write_private(directory / "server.properties", "".join(f"{k}={v}\n" for k, v in settings.items()))
    write_private(directory / "log4j2.properties", _LOGGING)
    jvm = [str(java), *_JVM_OPTIONS, "-Dlog4j2.configurationFile=log4j2.properties", "-cp", f"{jars}/*"]
    if not (directory / "data").exists():
        _format(directory, jvm)
    launch = Launch([*jvm, "kafka.Kafka", "server.properties"], str(directory))
    return Child("broker", launch, port, f"kafka://{HOST}:{port}", other_ports=(controller_port,))


def _format(directory: Path, jvm: list[str]) -> None:
    # Aside and then renamed, so that an interrupted first start leaves nothing half made.
    draft = directory / "draft"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    cluster = f"--cluster-id={secrets.token_urlsafe(16)}"
    tool = ["-XX:TieredStopAtLevel=1", "kafka.tools.StorageTool", "format", cluster]
    shutil.copy(directory / "log4j2.properties", draft)
    Launch([*jvm, *tool, "--config=../server.properties"], str(draft)).run("format Kafka's storage")
    (draft / "data").rename(directory / "data")
    shutil.rmtree(draft)
