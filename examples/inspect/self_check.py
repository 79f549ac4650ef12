"""Run inspect-ai's conformance checks against the `e2b` provider of inspect-sandboxes."""

import asyncio
import sys
from pathlib import Path

from inspect_ai.util._sandbox import self_check
from inspect_sandboxes.e2b._e2b import E2BSandboxEnvironment as Provider

DOCKERFILE = str(Path(__file__).with_name("Dockerfile"))

# What the provider or E2B's protocol rules out, with the words of each failure. README.md says why.
CANNOT_PASS = {
    "test_read_file_as_user": "unexpected keyword argument 'user'",
    "test_write_file_as_user": "unexpected keyword argument 'user'",
    "test_read_file_not_allowed": "PermissionError but no exception",
    "test_write_text_file_without_permissions": "PermissionError but no exception",
    "test_write_binary_file_without_permissions": "PermissionError but no exception",
    "test_exec_permission_error": "PermissionError but no exception",
    "test_exec_as_nonexistent_user": "AuthenticationException",
    "test_exec_timeout_not_raised_on_fast_signal_death": "got -1",
    "test_exec_large_command": "over the limit",
}


async def ends_as_expected(name, sandbox):
    try:
        await getattr(self_check, name)(sandbox)
    except Exception as error:
        said = f"{type(error).__name__}: {error}".replace("\n", " ")
        expected = name in CANNOT_PASS and CANNOT_PASS[name] in said
        print("XFAIL" if expected else "FAIL", name, said[:300], flush=True)
        return expected
    print("PASS", name, flush=True)
    return True


async def main():
    await Provider.task_init("self_check", DOCKERFILE)
    try:
        sandbox = (await Provider.sample_init("self_check", DOCKERFILE, {}))["default"]
        return all([await ends_as_expected(name, sandbox) for name in self_check.__all__])
    finally:
        await Provider.task_cleanup("self_check", DOCKERFILE, cleanup=True)


sys.exit(0 if asyncio.run(main()) else 1)
