"""The operator's settings: a TOML file over the defaults here, and a few environment variables over that."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, inspect

from agentenv.cluster_settings import ClusterConfig, GatewayConfig, SchedulerConfig
from agentenv.errors import Invalid
from agentenv.images.build_settings import BuildConfig
from agentenv.images.settings import ImageConfig
from agentenv.logs import LogConfig
from agentenv.metrics import MetricsConfig
from agentenv.model import CpuModel, Cpus, MemoryMib, VmmName
from agentenv.net.settings import NetworkConfig
from agentenv.storage.choice import StorageConfig
from agentenv.storage.settings import Gigabytes, OssConfig, P2pConfig
from agentenv.volumes.settings import VolumesConfig

Seconds = Annotated[float, Meta(ge=0, le=10**9)]
Count = Annotated[int, Meta(ge=0)]

_VARIABLES = {"API_ADDR": "api_addr", "AENV_HOME_PATH": "home_path", "AENV_DEPS_PATH": "deps_path"}


class Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class MachineConfig(Section, frozen=True):
    vcpu_count: Cpus = 1
    mem_size_mib: MemoryMib = 512
    disk_size_mib: Annotated[int, Meta(ge=1024, le=1 << 23)] = 8192
    accelerator: Literal["auto", "kvm", "tcg"] = "auto"
    cpu_baseline: CpuModel = "host"
    vmm: VmmName = "qemu"
    firecracker_path: str = ""


class OrchestratorConfig(Section, frozen=True):
    default_on_timeout: Literal["pause", "kill"] = "pause"
    auto_resume_min_sandbox_timeout_secs: Seconds = 300
    frozen_secs: Seconds = 30
    min_available_memory_mib: Count = 512
    admission_wait_secs: Annotated[float, Meta(ge=0, le=300)] = 20
    admission_queue_max: Count = 512
    park_after_idle_secs: Seconds = 2
    guest_answer_secs: Annotated[float, Meta(gt=0, le=3600)] = 30


class Switch(Section, frozen=True):
    enabled: bool = True


class PoolConfig(Section, frozen=True):
    low_watermark: Count = 2
    high_watermark: Count = 16
    idle_secs: Seconds = 300
    templates_max: Annotated[int, Meta(ge=1)] = 4
    network: Switch = Switch()
    vmm: Switch = Switch()
    warm: Switch = Switch()

    def __post_init__(self) -> None:
        if self.low_watermark > self.high_watermark:
            raise ValueError("low_watermark is above high_watermark")


class ProxyConfig(Section, frozen=True):
    domains: tuple[Annotated[str, Meta(pattern=r"^[A-Za-z0-9.-]+(:[0-9]+)?$")], ...] = ()


class TlsConfig(Section, frozen=True):
    listen_addr: str = ""
    certificate_file: str = "$AENV_HOME/secrets/tls/server.pem"
    key_file: str = ""  # By default the key is in the certificate's file.


class TemplatesConfig(Section, frozen=True):
    code_interpreter: bool = True


class ExtensionConfig(Section, frozen=True):
    url: Annotated[str, Meta(pattern="^(https?://.+)?$")] = ""
    timeout_ms: Annotated[int, Meta(gt=0)] = 5000


class NodeIdentityConfig(Section, frozen=True):
    node_id: str = ""  # By default the host's name.
    cluster_id: str = "00000000-0000-0000-0000-000000000000"


class PosixConfig(Section, frozen=True):
    snapshot_store: str = "$AENV_HOME/snapshot-store"


class BackendConfig(Section, frozen=True):
    posix_fs: PosixConfig = PosixConfig()
    oss: OssConfig | None = None


class SnapshotConfig(Section, frozen=True):
    repository_backend: Literal["posix_fs", "oss"] = "posix_fs"
    local_cache_max_gb: Gigabytes = 50
    sync_secs: Annotated[float, Meta(ge=0.1, le=3600)] = 5
    gc_interval_secs: Seconds = 3600  # In these three, 0 is never.
    paused_expiry_secs: Seconds = 0
    unnamed_expiry_secs: Seconds = 0
    min_free_mb: Count = 1024
    prefetch_record_secs: Annotated[float, Meta(ge=0, le=600)] = 10


class Config(Section, frozen=True):
    api_addr: str = "127.0.0.1:8000"
    home_path: str = "/var/lib/aenv"
    deps_path: str = "$AENV_HOME/deps"
    machine: MachineConfig = MachineConfig()
    orchestrator: OrchestratorConfig = OrchestratorConfig()
    pool: PoolConfig = PoolConfig()
    sandbox_proxy: ProxyConfig = ProxyConfig()
    snapshot: SnapshotConfig = SnapshotConfig()
    backend: BackendConfig = BackendConfig()
    p2p: P2pConfig = P2pConfig()
    network: NetworkConfig = NetworkConfig()
    storage: StorageConfig = StorageConfig()
    volumes: VolumesConfig = VolumesConfig()
    log: LogConfig = LogConfig()
    metrics: MetricsConfig = MetricsConfig()
    tls: TlsConfig = TlsConfig()
    templates: TemplatesConfig = TemplatesConfig()
    image: ImageConfig = ImageConfig()
    build: BuildConfig = BuildConfig()
    custom_extension: ExtensionConfig = ExtensionConfig()
    node_identity: NodeIdentityConfig = NodeIdentityConfig()
    cluster: ClusterConfig = ClusterConfig()
    gateway: GatewayConfig = GatewayConfig()
    scheduler: SchedulerConfig = SchedulerConfig()

    def __post_init__(self) -> None:
        _check_address("api_addr (API_ADDR)", self.api_addr)
        if self.tls.listen_addr:
            _check_address("tls.listen_addr", self.tls.listen_addr)
        if self.snapshot.repository_backend == "oss" and not self.backend.oss:
            raise ValueError('snapshot.repository_backend is "oss", so there must be a [backend.oss] section')

    @property
    def oss(self) -> OssConfig | None:
        return self.backend.oss if self.snapshot.repository_backend == "oss" else None

    @property
    def port(self) -> int:
        return int(self.api_addr.rpartition(":")[2])

    @property
    def domains(self) -> tuple[str, ...]:
        """Never empty: a client that is given no domain sends its commands and tokens to E2B's cloud."""
        return tuple(domain.lower() for domain in self.sandbox_proxy.domains) or (f"localhost:{self.port}",)

    @property
    def home(self) -> Path:
        return Path(self.home_path).resolve()

    def path(self, setting: str) -> Path:
        return Path(setting.replace("$AENV_HOME", str(self.home))).resolve()


def _check_address(key: str, address: str) -> None:
    match = re.fullmatch(r".+:([0-9]{1,5})", address)
    if not match or not 0 < int(match[1]) < 65536:
        raise ValueError(f"{key} must be like 127.0.0.1:8000, not {address!r}")


def load(file: Path | None, environment: Mapping[str, str]) -> Config:
    try:
        settings: dict[str, Any] = tomllib.loads(file.read_text(encoding="utf-8-sig")) if file else {}
    except OSError as error:
        raise Invalid(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise Invalid(f"{file} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise Invalid(f"{file} is not valid TOML: {error}") from None
    settings |= {key: environment[name] for name, key in _VARIABLES.items() if environment.get(name)}
    if environment.get("AENV_NODE_ID") and isinstance(identity := settings.setdefault("node_identity", {}), dict):
        identity["node_id"] = environment["AENV_NODE_ID"]
    try:
        return msgspec.convert(settings, Config)
    except msgspec.ValidationError as error:
        raise Invalid(f"{file or 'the environment'}: {_explained(str(error))}") from None


def _explained(error: str) -> str:
    """With the choices, if the value is not one of them."""
    text = error.replace("`$.", "`")
    if not (match := re.fullmatch(r"Invalid enum value .* - at `([\w.]+)`", text)):
        return text
    kind = inspect.type_info(Config)
    for key in match[1].split("."):
        fields = kind.fields if isinstance(kind, inspect.StructType) else ()
        kind = next((field.type for field in fields if field.encode_name == key), kind)
    return f"{text}; use one of {', '.join(map(repr, kind.values))}" if isinstance(kind, inspect.LiteralType) else text
