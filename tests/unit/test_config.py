import re

import msgspec
import pytest

from agentenv.config import Config, load
from agentenv.errors import Invalid
from tests.prepared import ROOT

SHIPPED = ROOT / "config/aenv.toml"


def loaded(tmp_path, content, **environment):
    (tmp_path / "aenv.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load(tmp_path / "aenv.toml", environment)


def keys_of(table):
    return {name for key, value in table.items() for name in (keys_of(value) if isinstance(value, dict) else [key])}


def test_the_shipped_file_states_every_key_with_its_default():
    assert load(SHIPPED, {}) == load(None, {}) == Config()
    stated = set(re.findall(r"^(?:# )?(?:\w+\.)?(\w+) = ", SHIPPED.read_text(), re.MULTILINE))
    assert keys_of(msgspec.to_builtins(Config())) - stated == set()


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("colour = 1", "unknown field `colour`"),
        ("[pool]\nlow_watermarc = 1", "unknown field `low_watermarc` - at `pool`"),
        ("[Machine]\nvcpu_count = 1", "unknown field `Machine`"),
        ("[machine]\nvcpu_count = 0", "`machine.vcpu_count`"),
        ('[machine]\nmem_size_mib = "512"', "`machine.mem_size_mib`"),
        ('[machine]\naccelerator = "xen"', "`machine.accelerator`"),
        ("[pool]\nlow_watermark = 99", "low_watermark is above high_watermark"),
        ('api_addr = "8000"', "api_addr"),
        ("[pool", "not valid TOML"),
        ("a = 1".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_is_an_error_that_names_it(tmp_path, text, named):
    with pytest.raises(Invalid, match=re.escape(named)):
        loaded(tmp_path, text)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    assert loaded(tmp_path, "\ufeff[machine]\r\nvcpu_count = 2\r\n").machine.vcpu_count == 2


def test_the_environment_beats_the_file(tmp_path):
    config = loaded(tmp_path, 'home_path = "/a"\napi_addr = "[::1]:1"', AENV_HOME_PATH="/b")
    assert (str(config.path(config.deps_path)), config.port) == ("/b/deps", 1)


def test_a_missing_file_is_an_error(tmp_path):
    with pytest.raises(Invalid, match="No such file"):
        load(tmp_path / "absent.toml", {})


def test_a_wrong_choice_is_told_the_right_ones(tmp_path):
    (tmp_path / "aenv.toml").write_text('machine.accelerator = "TCG"')
    with pytest.raises(Invalid, match=r"`machine\.accelerator`; use one of 'auto', 'kvm', 'tcg'"):
        load(tmp_path / "aenv.toml", {})
