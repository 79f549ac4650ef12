"""The host's CPU, and what of it a guest on KVM comes to depend on. Features have the names in /proc/cpuinfo."""

import re
from pathlib import Path

from agentenv.model import Cpu, CpuModel

# The levels of the x86-64 psABI. Every server CPU that has the second also has AES, which TLS is slow without.
_V2 = ("aes", "cx16", "lahf_lm", "pclmulqdq", "pni", "popcnt", "sse4_1", "sse4_2", "ssse3")
_V3 = (*_V2, "abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe", "xsave")
_V4 = (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl")
BASELINES: dict[CpuModel, tuple[str, ...]] = {"x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}

# Instructions and the state that goes with them. The other flags come and go with the host's kernel and microcode.
_USED_BY_GUESTS = re.compile(
    r"(avx|amx|sse|xsave)\w*|adx|cl(flushopt|wb|zero)|f(ma4|sgsbase)|gfni|hle|invpcid|la57|movdir\w+|pcid|pdpe1gb|pku"
    r"|rd(pid|rand|seed|tscp)|rtm|serialize|sha_ni|sm[ae]p|tbm|umip|v(aes|pclmulqdq)|xop|" + "|".join(_V4)
)


def cpuinfo(field: str) -> str:
    """Of the first CPU, or empty."""
    with Path("/proc/cpuinfo").open() as lines:  # Reading all of it takes a while on a large host.
        return next((line.partition(":")[2].strip() for line in lines if line.partition(":")[0].strip() == field), "")


def host_cpu() -> Cpu:
    features = sorted(flag for flag in cpuinfo("flags").split() if _USED_BY_GUESTS.fullmatch(flag))
    return Cpu("host", cpuinfo("vendor_id"), tuple(features))


def as_model(host: Cpu, model: CpuModel) -> Cpu:
    """What a guest would see. Even a baseline has the host's vendor, whose ways the guest's kernel adopts."""
    return host if model == "host" else Cpu(model, host.vendor, tuple(sorted(BASELINES[model])))


def shortfall(host: Cpu, needed: Cpu) -> str | None:
    """Why a guest that has seen one CPU cannot continue on the other."""
    if needed.vendor not in ("", host.vendor):
        return f"needs a CPU from {needed.vendor}, and this host's is from {host.vendor}"
    if missing := sorted(set(needed.features) - set(host.features)):
        return f"needs CPU features that this host lacks: {' '.join(missing)[:500]}"
    return None
