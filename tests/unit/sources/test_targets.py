import pytest

from nccl_exporter.identity.job_ports import job_ports
from nccl_exporter.sources.inputs import InputError
from nccl_exporter.sources.remote.client import load_client
from nccl_exporter.sources.remote.targets import listed_targets


@pytest.mark.parametrize(
    ("text", "urls"),
    [
        ("gpu[009-010,064]", ["http://gpu009:10128", "http://gpu010:10128", "http://gpu064:10128"]),
        ("r[1-2]n[3]:99", ["http://r1n3:99", "http://r2n3:99"]),
        (" a, b:1\r\na,\n", ["http://a:10128", "http://b:1"]),
        ("[::1]:7,https://10.0.0.1/", ["http://[::1]:7", "https://10.0.0.1:10128"]),
    ],
)
def test_lists_of_nodes(text, urls):
    assert [url for target in listed_targets(text, "http") for url in target.urls] == urls


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not a list"),
        ("gpu[1-4", "not a list"),
        ("gpu[4-1]", "not a host list"),
        ("gpu[a-b]", "not a host list"),
        ("a:70000", "not host"),
        ("@compute", "not host"),
        ("a/b", "not host"),
        ("gpu[1-99999999999]", "at most 32,768"),
        ("r[1-999]n[1-999]", "at most 32,768"),
    ],
)
def test_a_wrong_list_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        listed_targets(text, "http")


def test_the_ports_of_a_jobs_own_daemon_never_change():
    """A node and `inspect` may be of different releases."""
    assert job_ports("4211") == [64423, 61065, 61171]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tls_config: {ca_file: gone.crt}", "No such file"),
        ("tls_config: {ca_file: client.yml}", "not valid PEM"),
        ("oauth2: {}", "unknown field `oauth2`"),
        ("basic_auth: {password: s3cret", "not valid YAML"),
    ],
)
def test_a_wrong_client_file_is_refused_without_its_secrets(tmp_path, text, message):
    (tmp_path / "client.yml").write_text(text)
    with pytest.raises(InputError, match=message) as refusal:
        load_client(str(tmp_path / "client.yml"))
    assert "s3cret" not in str(refusal.value)
