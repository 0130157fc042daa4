"""The options of --api-keys-file, as people write them."""

import pytest

from ggufleet import GgufleetError
from ggufleet.rpc.credentials import read_keys
from ggufleet.rpc.policy import Policy


def read(tmp_path, text):
    (tmp_path / "keys").write_bytes(text.encode())
    return read_keys(tmp_path / "keys")


def test_a_caller_has_several_keys_and_one_policy(tmp_path):
    text = (
        "\ufeffchat old weight=2.5  # until May\r\n"
        "chat new== Priority=Batch tokens-per-minute=9 weight=2.5\r\n"
        "plain #key\n"
    )
    keys = read(tmp_path, text)
    names = [keys.identify(f"Bearer {key}") for key in ("old", "new==", "#key")]
    assert names == ["chat", "chat", "plain"]
    assert keys.policies == {"chat": Policy(2.5, "batch", tokens_per_minute=9), "plain": Policy()}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a secret weight=0", "bad weight.*from 0.001 to 1000"),
        ("a secret weight=nan", "bad weight"),
        ("a secret weight = 2", "bad weight; write weight=VALUE"),
        ("a secret priority=low", "interactive or batch"),
        ("a secret tokens_per_minute=10,000", "in digits alone"),
        ("a secret concurrency=0", "above 0"),
        ("a other secret", "no option.*weight, priority"),
        ("a weight=2", "in place of its key"),
        ("a secret weight=2\na other weight=3", "line 2 .* a second weight"),
    ],
)
def test_a_bad_option_is_named_and_no_key_is_quoted(tmp_path, text, message):
    with pytest.raises(GgufleetError, match=message) as caught:
        read(tmp_path, text)
    assert "secret" not in str(caught.value)
