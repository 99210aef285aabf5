"""Creates a bucket on an S3 server that is just starting, and waits until it takes writes."""

import sys
import time
from contextlib import suppress

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

PATIENCE_SECONDS = 180


def make_bucket(name: str) -> None:
    s3 = boto3.client("s3", config=Config(retries={"total_max_attempts": 1}))
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            with suppress(ClientError):  # it may exist
                s3.create_bucket(Bucket=name)
            s3.put_object(Bucket=name, Key=".ready", Body=b"." * 4096)  # listing works earlier
            s3.delete_object(Bucket=name, Key=".ready")
            return
        except (BotoCoreError, ClientError) as error:
            if time.monotonic() > deadline:
                sys.exit(f"The bucket {name!r} takes no writes: {error}")
            time.sleep(0.25)


if __name__ == "__main__":
    make_bucket(sys.argv[1])
