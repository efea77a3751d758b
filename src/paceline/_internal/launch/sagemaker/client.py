"""Calls to AWS, and what their failures mean."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from paceline._internal.core.errors import PacelineError, SettingError
from paceline._internal.core.packages import require
from paceline._internal.launch.sagemaker.options import Request
from paceline._internal.launch.sagemaker.request import Submission, account_of, check_limits

_SIGN_IN = "Run `aws configure` or `aws sso login`, or name a profile in the config file."
_THROTTLED = ("Throttling", "ThrottlingException", "TooManyRequestsException", "RequestLimitExceeded", "SlowDown")
_FIXES = {
    **dict.fromkeys(_THROTTLED, "AWS is limiting this account's requests. Try again in a minute."),
    **dict.fromkeys(("ExpiredToken", "ExpiredTokenException", "UnrecognizedClientException"), _SIGN_IN),
    **dict.fromkeys(("InvalidClientTokenId", "InvalidAccessKeyId", "SignatureDoesNotMatch"), _SIGN_IN),
    **dict.fromkeys(("AccessDenied", "AccessDeniedException", "403"), "Ask for that permission for your AWS user."),
    "NoSuchEntity": "Create a role that SageMaker may assume, and write its name or ARN as iam_role_name.",
    "NoSuchBucket": "Create the bucket, or change output_path and code_location.",
    "ResourceLimitExceeded": "Raise the limit in AWS's Service Quotas, or choose another ec2_instance_type.",
}


class ServiceError(PacelineError, RuntimeError):
    """AWS has refused a request, or could not be reached.

    Attributes:
        code: AWS's name for the error, if it answered.
        is_transient: The same request may well succeed later.
    """

    def __init__(self, message: str, code: str = "", is_transient: bool = False) -> None:
        super().__init__(message)
        self.code, self.is_transient = code, is_transient


@contextmanager
def attempt(action: str) -> Iterator[None]:
    from botocore import exceptions

    try:
        yield
    except exceptions.ClientError as error:
        code, message = (str(error.response.get("Error", {}).get(key, "")) for key in ("Code", "Message"))
        is_transient = code in _THROTTLED or error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) >= 500
        text = f"Cannot {action}: {message.rstrip('.')} ({code}). {_FIXES.get(code, '')}"
        raise ServiceError(text.rstrip(), code, is_transient) from None
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError) as error:
        raise ServiceError(f"There are no AWS credentials to {action} with ({error}). {_SIGN_IN}") from None
    except exceptions.ParamValidationError as error:
        raise SettingError(f"Cannot {action}: {error}") from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise ServiceError(f"Cannot {action}: {error}. Check the network and the region.", is_transient=True) from None
    except exceptions.BotoCoreError as error:
        raise ServiceError(f"Cannot {action}: {str(error).rstrip('.')}. {_SIGN_IN}") from None


class Aws:
    """Making one reads the user's files. Only its clients look for credentials, which may use the network."""

    def __init__(self, profile: str | None, region: str | None) -> None:
        boto3 = require("boto3", "Submitting a SageMaker job")
        with attempt("open the AWS profile"):
            self._session = boto3.Session(profile_name=profile, region_name=region)
            self.region: str = self._session.region_name
        if not self.region:
            raise SettingError("No AWS region is chosen. Write one in the config file, as in region: us-east-1.")
        self.profile = profile
        self.client = functools.cache(self._client)

    def secrets(self) -> list[str]:
        """The secret parts of the credentials in use."""
        from botocore.exceptions import NoCredentialsError

        with attempt("submit the job"):
            credentials = self._session.get_credentials()
            if credentials is None:
                raise NoCredentialsError
            frozen = credentials.get_frozen_credentials()
        return [secret for secret in (frozen.secret_key, frozen.token) if secret]

    def role_arn(self, role: str) -> str:
        if role.startswith("arn:"):
            account_of(role)
            return role
        with attempt(f"find the IAM role {role}"):
            return str(self.client("iam").get_role(RoleName=role.rpartition("/")[2])["Role"]["Arn"])

    def upload(self, submission: Submission, archive: IO[bytes]) -> None:
        bucket, _, key = submission.code_uri.removeprefix("s3://").partition("/")
        extra = {}
        if submission.own_bucket is not None:
            # Its name is easy to guess, so another account could have taken it.
            owner = {"ExpectedBucketOwner": account_of(submission.request["RoleArn"])}
            self._provide_bucket(submission.own_bucket, owner)
            extra = owner if bucket == submission.own_bucket else {}
        if kms_key := submission.request["OutputDataConfig"].get("KmsKeyId"):
            extra |= {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": kms_key}
        with attempt(f"upload {submission.code_uri}"):
            self.client("s3").upload_fileobj(archive, bucket, key, ExtraArgs=extra)

    def create_job(self, request: Request) -> None:
        try:
            with attempt("create the training job"):
                self.client("sagemaker").create_training_job(**request)
        except ServiceError as error:
            if error.code != "ResourceInUse":  # The name is new, so that is a retry whose first try had arrived.
                raise

    def _provide_bucket(self, bucket: str, owner: dict[str, str]) -> None:
        try:
            with attempt(f"use the bucket {bucket}"):
                self.client("s3").head_bucket(Bucket=bucket, **owner)
        except ServiceError as error:
            if error.code not in ("404", "NoSuchBucket"):
                raise
            location = {"CreateBucketConfiguration": {"LocationConstraint": self.region}}
            with attempt(f"create the bucket {bucket}"):
                self.client("s3").create_bucket(Bucket=bucket, **({} if self.region == "us-east-1" else location))

    def _client(self, service: str) -> Any:
        from botocore.config import Config

        return self._session.client(service, config=Config(retries={"mode": "standard", "total_max_attempts": 6}))


def validate(request: Request) -> None:
    """Check the request against botocore's model of the service."""
    from botocore.session import Session
    from botocore.validate import validate_parameters

    shape = Session().get_service_model("sagemaker").operation_model("CreateTrainingJob").input_shape
    with attempt("write the request"):
        validate_parameters(request, shape)
    check_limits(request, shape)
    # A type that this botocore does not know may be newer than it, so only its form is checked.
    if not (instance_type := request["ResourceConfig"]["InstanceType"]).startswith("ml."):
        raise SettingError(f"SageMaker's instance types start with ml. Write ec2_instance_type: ml.{instance_type}")
