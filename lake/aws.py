"""Finds the AWS region and credentials, in one way for the lake and for Kinesis."""

import os
from collections.abc import Mapping
from typing import Any

from lake.errors import LakeError

KEY_OPTIONS = ("access_key_id", "secret_access_key", "session_token")
SESSION_OPTIONS = (*KEY_OPTIONS, "token", "profile", "region", "default_region")
NO_CREDENTIALS = "no AWS credentials were found: set AWS_PROFILE or the keys, or run under a role"


def aws_session(region: str | None = None, options: Mapping[str, str] | None = None) -> Any:
    """A boto3 session. `options` are some of SESSION_OPTIONS; whatever they leave open is found as the AWS CLI does.

    The region is the one given, else AWS_REGION, AWS_DEFAULT_REGION, the profile's, or the EC2 instance's. boto3
    alone knows neither the second nor the last.
    """
    import boto3  # slow to load, and a local lake needs none of it
    import botocore.session
    from botocore.exceptions import BotoCoreError
    from botocore.utils import IMDSRegionProvider

    options = options or {}
    try:
        core = botocore.session.Session(profile=options.get("profile"))
        if "access_key_id" in options:
            token = options.get("session_token") or options.get("token")
            core.set_credentials(options["access_key_id"], options.get("secret_access_key", ""), token)
        region = region or options.get("region") or options.get("default_region") or os.environ.get("AWS_REGION")
        region = region or core.get_config_variable("region") or IMDSRegionProvider(core).provide()
        return boto3.Session(botocore_session=core, region_name=region)
    except BotoCoreError as error:
        raise LakeError(f"the AWS settings cannot be read: {error}") from error


def s3_endpoint(session: Any) -> str | None:
    """From AWS_ENDPOINT_URL_S3, AWS_ENDPOINT_URL or the profile. None means AWS's own."""
    from botocore.configprovider import ConfiguredEndpointProvider

    core = session._session
    endpoint: str | None = ConfiguredEndpointProvider(core.full_config, core.get_scoped_config(), "s3").provide()
    return endpoint or os.environ.get("AWS_ENDPOINT")


def current_keys(session: Any) -> dict[str, str | None]:
    """By KEY_OPTIONS. botocore renews temporary ones well before they expire."""
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        credentials = session.get_credentials()
        keys = credentials and credentials.get_frozen_credentials()
    except (BotoCoreError, ClientError) as error:
        raise ConnectionError(f"AWS credentials could not be fetched: {error}") from error
    if keys is None:  # also when the instance's metadata service did not answer, so it is worth trying again
        raise PermissionError(NO_CREDENTIALS)
    return dict(zip(KEY_OPTIONS, (keys.access_key, keys.secret_key, keys.token), strict=True))
