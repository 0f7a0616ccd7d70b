import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from nccl_exporter import tokens
from nccl_exporter.tokens import Token, readable_tokens, server_tokens

SECRET = "0123456789abcdef"


@pytest.fixture
def places(tmp_path, monkeypatch):
    installed, in_home, spare = tmp_path / "installed", tmp_path / "home/.config/own/token", tmp_path / "a/b/token"
    for folder in ("home", "a"):
        (tmp_path / folder).mkdir()
    monkeypatch.setattr(tokens, "INSTALLED", installed)
    monkeypatch.setattr(tokens, "_own_paths", lambda: [in_home, spare])
    return installed, in_home, spare


def test_daemons_that_start_at_once_agree_on_one_token_and_a_client_makes_none(places):
    assert readable_tokens() == []
    with ThreadPoolExecutor(8) as pool:
        made = {token for found in pool.map(lambda _: server_tokens(), range(32)) for token in found}
    assert ([*made], os.listdir(places[1].parent)) == (readable_tokens(), ["token"])


def test_a_jobs_own_daemon_does_not_take_the_installed_token(places):
    places[0].write_text(SECRET)
    [installed], [own] = server_tokens(), server_tokens(own_only=True)
    assert (installed.secret, readable_tokens()) == (SECRET.encode(), [installed, own])
    assert SECRET not in f"{installed} {[installed]}"


def test_a_user_with_no_home_gets_a_token_elsewhere(places, tmp_path):
    (tmp_path / "home").rmdir()
    assert [token.source for token in server_tokens()] == [str(places[2])]


@pytest.mark.parametrize("how", ["readable", "a link", "a pipe", "another's"])
def test_a_file_that_another_user_may_know_is_not_trusted(places, tmp_path, monkeypatch, how):
    (tmp_path / "home").rmdir()
    (known := tmp_path / "known").write_text(SECRET)
    known.chmod(0o644 if how == "readable" else 0o600)
    (spare := places[2]).parent.mkdir()
    {"a link": lambda: spare.symlink_to(known), "a pipe": lambda: os.mkfifo(spare)}.get(
        how, lambda: known.rename(spare)
    )()
    if how == "another's":
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert server_tokens() == readable_tokens() == []


def test_a_proof_is_for_one_challenge_and_one_address_however_that_is_spelt():
    proof = Token(SECRET.encode(), "").proof
    assert proof("a", "10.0.0.1", 1) == proof("a", "::ffff:10.0.0.1", 1)
    assert (
        len(
            {proof("a", "10.0.0.1", 1), proof("b", "10.0.0.1", 1), proof("a", "10.0.0.2", 1), proof("a", "10.0.0.1", 2)}
        )
        == 4
    )
