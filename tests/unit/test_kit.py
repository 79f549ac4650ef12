import hashlib
import json

import pytest

from agentenv.errors import Conflict, Damaged
from agentenv.model import Machine
from agentenv.vmm import kit, qemu


def test_the_virtual_hardware_changes_only_with_its_version():
    """Every stored snapshot's device state depends on it."""
    arguments = [qemu.machine_arguments(Machine(1, 512, 1024), each, ["a", "b"], "c", "d") for each in ("kvm", "tcg")]
    assert (kit.HARDWARE_VERSION, hashlib.sha256(repr(arguments).encode()).hexdigest()[:12]) == (1, "e0fe77a5a301")


def test_a_kit_that_is_missing_or_from_a_newer_release_is_not_run(tmp_path):
    with pytest.raises(Damaged, match="missing"):
        kit.require_supported(tmp_path)
    (tmp_path / "kit.json").write_text(json.dumps({"wire_version": 2, "hardware_version": 1, "kernel": "7"}))
    with pytest.raises(Conflict, match="newer release"):
        kit.require_supported(tmp_path)
