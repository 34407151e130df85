"""What is particular to S3: regions, partitions, policies, keys, and the options that change a request."""

# ruff: noqa: F811

import base64
import hashlib
import os
import pickle
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import parse_qs

import pytest
from botocore.auth import S3ExpressAuth, S3SigV4Auth
from botocore.awsrequest import AWSRequest

import framefeed as ff
from framefeed.loader.helpers.transport import SharedPickle
from framefeed.lru import Lru
from framefeed.process import ProcessLocal
from framefeed.storage import s3
from framefeed.storage.aws import AwsSettings, Keys
from framefeed.storage.locations import open_folder, open_source
from framefeed.storage.source import Access
from storage.test_remote_logins import BLOB, guarded, opened, plain, read, root, write  # noqa: F401
from support.loading import run_script
from support.media import painted_numbers, write_video
from support.object_server import Fault, ObjectServer
from support.proxy import ProxyServer, new_authority
from support.remote import SECRET, isolated  # noqa: F401

ROLE = "arn:aws:iam::123456789012:role/"


def keys(server, **options):
    return {"endpoint": server.url, "key": "dummy", "secret": SECRET, "retries": 0} | options


def assert_readable(options, bucket="bucket"):
    """Each begins anew, so that neither learns from the other."""
    access = Access(storage_options=options)
    assert open_folder(f"s3://{bucket}", access).files_under("") == ["blob"]
    assert read(open_source(f"s3://{bucket}/blob", access))


def refusing(server, refusal):
    usual = server.respond
    server.respond = lambda request: refusal(request) or usual(request)


@pytest.mark.parametrize("options", [{}, {"request_payer": True}])
@pytest.mark.parametrize(
    "answer",
    [
        (301, {"x-amz-bucket-region": "eu-west-3"}, b"<Error><Code>PermanentRedirect</Code></Error>"),
        (400, {}, b"<Error><Code>AuthorizationHeaderMalformed</Code><Region>eu-west-3</Region></Error>"),
    ],
)
def test_reads_and_listings_follow_a_bucket_to_its_region(plain, options, answer):
    refusing(plain, lambda request: request.signer[1] != "eu-west-3" and answer)
    assert_readable(keys(plain, **options))
    assert [each.signer[1] for each in plain.seen].count("us-east-1") == 2
    assert {each.headers.get("x-amz-request-payer") for each in plain.seen} == {
        "requester" if options else None
    }


def test_an_unsigned_reader_follows_a_bucket_to_its_regions_host(plain, root, monkeypatch):
    with ObjectServer(root) as other:
        hosts = {"us-east-1": other, "eu-west-3": plain}
        monkeypatch.setattr(
            "framefeed.storage.aws._amazon_url", lambda b, region, *_: f"{hosts[region].url}/{b}"
        )
        other.faults.append(Fault(301, 99, headers={"x-amz-bucket-region": "eu-west-3"}))
        assert_readable({"anon": True})
    assert not any(each.signer for each in plain.seen)


def test_a_bucket_that_is_always_elsewhere_is_an_error(plain):
    plain.faults.append(Fault(301, 99, headers={"x-amz-bucket-region": "eu-west-3"}))
    with pytest.raises(OSError, match=r"in another region\. Set region"):
        opened(**keys(plain))
    assert len(plain.seen) == 4


@pytest.mark.parametrize(
    ("bucket", "region", "variable", "host"),
    [
        ("bkt", "cn-north-1", None, "bkt.s3.cn-north-1.amazonaws.com.cn"),
        ("a.b.c", "cn-northwest-1", None, "s3.cn-northwest-1.amazonaws.com.cn/a.b.c"),
        ("bkt", "us-gov-west-1", "AWS_USE_FIPS_ENDPOINT", "bkt.s3-fips.us-gov-west-1.amazonaws.com"),
        ("bkt", "eu-west-3", "AWS_USE_DUALSTACK_ENDPOINT", "bkt.s3.dualstack.eu-west-3.amazonaws.com"),
        (
            "b--usw2-az1--x-s3",
            "us-west-2",
            None,
            "b--usw2-az1--x-s3.s3express-usw2-az1.us-west-2.amazonaws.com",
        ),
    ],
)
def test_amazons_hosts_are_botocores(monkeypatch, bucket, region, variable, host):
    """Nothing is sent. A table format's library is told of any host that it would not choose."""
    if variable:
        monkeypatch.setenv(variable, "true")
    settings = AwsSettings(bucket, {"region": region})
    assert settings.bucket_url(region) == settings.library_config()["endpoint"] == f"https://{host}"


def test_a_library_chooses_the_usual_host_itself():
    assert AwsSettings("bkt", {"region": "eu-west-3"}).library_config() == {"region": "eu-west-3"}
    assert AwsSettings("bkt", {}).library_config() == {}


def test_a_policy_may_deny_presigned_urls(plain):
    refusing(
        plain, lambda request: ("X-Amz-Signature" in request.query or not request.signer) and (403, {}, b"")
    )
    assert_readable(keys(plain))


@pytest.mark.parametrize("name", ["logs//b.mp4", "logs/./b.mp4", "/b.mp4"])
def test_a_key_is_not_a_path(plain, root, name):
    write_video(root / "odd.mp4", 7)
    write_video(root / "usual.mp4", 5)
    files = {f"clips/{name}": "odd.mp4", os.path.normpath(f"clips/{name}"): "usual.mp4", "clips/logs/": None}
    plain.page = lambda *_: ([(key, 1) for key in files], "")
    refusing(
        plain,
        lambda r: (file := files.get(r.path.removeprefix("/bucket/"))) and plain.file(r, f"{root}/{file}"),
    )
    options = {"storage_options": keys(plain)}
    assert painted_numbers(ff.Video(f"s3://bucket/clips/{name}", **options).frames_at_indices([6]).data) == [
        6
    ]
    folder = open_folder("s3://bucket/clips", Access(**options))
    assert len(folder.files_under("")) == 2
    assert pickle.loads(pickle.dumps(folder)).open(name).size == (root / "odd.mp4").stat().st_size
    clips = ff.ClipDataset("s3://bucket/clips", clip_len=1, array_type="numpy", **options)
    assert len(clips) == (5 if "/./" in name else 7 + 5)  # A folder whose name begins with a dot is hidden.


@pytest.mark.parametrize(
    "body",
    [
        b"<html></html>",
        b"<ListBucketResult><Contents>",
        b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>",
        b"<ListBucketResult><NextContinuationToken>again</NextContinuationToken></ListBucketResult>",
    ],
)
def test_a_listing_that_is_not_whole_is_an_error(plain, body):
    refusing(plain, lambda _: (200, {}, body))
    with pytest.raises(OSError, match="not a whole listing"):
        open_folder("s3://bucket", Access(storage_options=keys(plain))).files_under("")


def assumed_roles(server):
    return [
        parse_qs(each.body.decode())["RoleArn"][0].removeprefix(ROLE) for each in server.seen if each.body
    ]


@pytest.mark.parametrize("profile", [None, "data"])
def test_a_profiles_role_comes_before_the_pods(guarded, monkeypatch, profile):
    guarded.lifetime_s, token = 3600, write("token", "dummy")
    pod = f"[profile pod]\nrole_arn = {ROLE}pod\nweb_identity_token_file = {token}\n"
    write(".aws/config", f"{pod}[profile data]\nrole_arn = {ROLE}data\nsource_profile = pod\n")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(token))
    monkeypatch.setenv("AWS_ROLE_ARN", f"{ROLE}pod")
    if profile:
        monkeypatch.setenv("AWS_PROFILE", profile)
    assert_readable({})
    assert assumed_roles(guarded) == ["pod", "data"][: 1 + bool(profile)]


def test_keys_outlast_the_moment_in_which_their_file_is_empty(guarded, monkeypatch):
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{guarded.url}/container")
    profile = "[default]\naws_access_key_id={}\naws_secret_access_key=b\naws_session_token=" + guarded.token
    for text, key in ((profile.format("old"), "old"), ("", "old"), (profile.format("new"), "new")):
        write(".aws/credentials", text)
        assert opened() and guarded.seen[-1].signer[0] == key


def test_options_may_name_a_role_or_a_container(guarded):
    guarded.lifetime_s, guarded.container_token, token = 3600, "dummy", str(write("token", "dummy"))
    assert_readable(
        {"role_arn": f"{ROLE}given", "web_identity_token_file": token, "sts_endpoint": guarded.url}
    )
    assert assumed_roles(guarded) == ["given"]
    container = f"{guarded.url}/container"
    assert_readable(
        {"container_credentials_full_uri": container, "container_authorization_token_file": token}
    )


@pytest.mark.parametrize(("minutes", "calls"), [(60, 1), (1, 2)])
def test_a_credential_provider_is_asked_again_as_its_keys_expire(guarded, minutes, calls):
    def provider():
        asked.append(expiry := datetime.now(UTC) + timedelta(minutes=minutes))
        return {"access_key_id": "a", "secret_access_key": "b", "token": guarded.token, "expires_at": expiry}

    asked = []
    assert_readable({"credential_provider": provider})
    assert len(asked) == calls


def test_a_directory_bucket_is_read_in_a_session(guarded, root):
    guarded.lifetime_s = 300
    (root / "bucket").rename(root / (name := "b--usw2-az1--x-s3"))
    assert_readable(keys(guarded, region="us-west-2"), name)
    assert ["/s3express/" in each.headers["authorization"] for each in guarded.seen] == [True] * 4
    assert ["session" in each.query for each in guarded.seen] == [True, False, False, False]


def test_a_signature_serves_all_reads_until_it_is_old(plain, monkeypatch):
    links, link = [], s3.S3Bucket.link
    monkeypatch.setattr(s3.S3Bucket, "link", lambda *arguments: links.append(1) or link(*arguments))
    source = opened(**keys(plain))
    assert read(source) and read(source) and len(links) == 1
    monkeypatch.setattr(s3, "SIGNATURE_LIFETIME_S", -1)
    assert read(opened(**keys(plain))) and len(links) == 3


def test_options_that_add_headers_or_a_prefix(plain):
    client = {"default_headers": {"X-Lab": b"7"}, "user_agent": "robot", "pool_idle_timeout": "5s"}
    key = base64.b64encode(bytes(32)).decode()
    assert_readable(keys(plain, client_options=client, sse_customer_key_base64=key))
    assert {(each.headers["x-lab"], each.headers["user-agent"]) for each in plain.seen} == {("7", "robot")}
    digests = [each.headers.get("x-amz-server-side-encryption-customer-key-md5") for each in plain.seen]
    assert digests == [None, *[base64.b64encode(hashlib.md5(bytes(32)).digest()).decode()] * 2]
    Path(plain.folder, "bucket/part").mkdir()
    Path(plain.folder, "bucket/blob").rename(Path(plain.folder, "bucket/part/blob"))
    assert_readable(keys(plain, prefix="part"))
    assert_readable(
        keys(plain, prefix="part", endpoint=f"{plain.url}/bucket", virtual_hosted_style_request=True)
    )


def test_options_for_certificates_and_proxies(plain, root, tmp_path, monkeypatch, isolated):
    monkeypatch.delenv("https_proxy")
    with ObjectServer(root, tls=new_authority(tmp_path / "ours.pem")) as server:
        assert_readable(
            keys(server, client_options={"root_certificate": (tmp_path / "ours.pem").read_bytes()})
        )
        assert_readable(keys(server, client_options={"allow_invalid_certificates": True}))
        with pytest.raises(OSError, match="not trusted"):
            opened(**keys(server))
    with ProxyServer(plain) as proxy:
        assert_readable(keys(plain, proxy_url=proxy.url))
        assert proxy.seen
    assert_readable(keys(plain, client_options={"proxy_url": isolated, "proxy_excludes": "127.0.0.1"}))


@pytest.mark.parametrize(("service", "token"), [("s3", None), ("s3", "to/ken+="), ("s3express", "token")])
@pytest.mark.parametrize(
    "url",
    [
        "https://bkt.s3.eu-west-3.amazonaws.com/a%20b/%C3%A9%2B~//./c.mp4",
        "https://Host.example:443/bkt?list-type=2&prefix=a%2Fb%20&delimiter=%2F&continuation-token=1%3D",
        "http://127.0.0.1:9000/?list-type=2&prefix=",
        "http://[::1]:80/bkt/key",
        "http://localhost:443/bkt/key",
    ],
)
def test_signatures_are_botocores(url, token, service):
    """Nothing is sent."""
    given, found = {"X-Amz-Request-Payer": " a  b ", "User-Agent": "robot"}, Keys("id", "se/cret", token)
    ours = s3.signed(url, given, found, "eu-west-3", service)
    signer = S3SigV4Auth(found, service, "eu-west-3")
    if service == "s3express":
        signer = S3ExpressAuth(found, service, "eu-west-3", identity_cache=None)
    request = AWSRequest("GET", url, given)
    request.context["timestamp"] = ours["x-amz-date"]
    signer._modify_request_before_signing(request)
    statement = signer.string_to_sign(request, signer.canonical_request(request))
    signer._inject_signature_to_request(request, signer.signature(statement, request))
    assert {k.lower(): v for k, v in ours.items()} == {k.lower(): v for k, v in request.headers.items()}


def test_an_endpoint_and_keys_that_are_spelt_out_need_no_botocore(plain, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "variable")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    script = f"""
from framefeed.storage.locations import open_source
from framefeed.storage.source import Access
for options in {keys(plain)}, {{"endpoint": "{plain.url}"}}:
    open_source("s3://bucket/blob", Access(storage_options=options))
print([name for name in ("botocore", "obstore") if name in sys.modules])
"""
    assert run_script(script, "") == "[]\n"
    assert [each.signer[0] for each in plain.seen] == ["dummy", "variable"]


def test_a_helper_signs_with_the_trainers_keys_until_they_are_refused(guarded, monkeypatch):
    def asked():
        return sum(each.path == "/container" for each in guarded.seen)

    guarded.lifetime_s = 3600
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{guarded.url}/container")
    source = opened(retries=0)
    in_helper = SharedPickle(source).pickled.load(None)
    assert guarded.token.encode() not in pickle.dumps(source) + pickle.dumps(in_helper)
    monkeypatch.setattr(s3, "_signers", ProcessLocal(lambda: Lru(1)))  # As in a new process.
    assert read(in_helper) and asked() == 1
    guarded.expire()
    assert read(in_helper) and asked() == 2
