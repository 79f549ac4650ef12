"""The tests that are worth the lab's time, as pytest's arguments."""

_CONTRACT = "tests/system/test_vmm_contract.py"

SUITES = {
    # CI's pass, which has five minutes. Its one server runs QEMU on KVM, on ublk, in cgroups of version 2.
    "short": [
        "tests/unit/test_cgroups.py",
        f"{_CONTRACT}::test_a_fork_has_its_parents_memory_and_disk_and_its_own_time_and_randomness[qemu]",
        f"{_CONTRACT}::test_sandboxes_carry_on_after_pauses_and_a_restart_of_the_server[qemu]",
    ],
    "core": [
        "tests/unit/test_cgroups.py",
        "tests/unit/test_ublk.py",
        "tests/unit/test_storage_daemon.py",
        _CONTRACT,
        "tests/system/test_kvm.py",
        "tests/system/test_transports.py",
        "tests/system/test_walls.py::test_a_vmm_has_a_user_and_namespaces_of_its_own_and_no_privilege",
        "tests/system/test_walls.py::test_a_vmm_reaches_no_other_disk_memory_socket_or_secret",
        "tests/system/test_walls.py::test_a_vmm_can_write_to_nothing_shared",
        "tests/system/test_walls.py::test_a_vmms_cgroup_limits_its_cpu_memory_and_threads",
    ],
}
