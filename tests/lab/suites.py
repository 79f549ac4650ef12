"""The tests that are worth the lab's time, as pytest's arguments."""

_STORAGE = "tests/unit/test_storage_daemon.py"

SUITES = {
    # CI's pass: one server, and five minutes in all.
    "short": [
        "tests/unit/test_cgroups.py",
        f"{_STORAGE}::test_killing_the_daemon_under_fio_fails_no_verification[ublk]",
        "tests/system/test_transports.py",
    ],
    "core": [
        "tests/unit/test_cgroups.py",
        "tests/unit/test_ublk.py",
        _STORAGE,
        "tests/system/test_transports.py",
    ],
}
