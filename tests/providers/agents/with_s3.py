import io
import os

import boto3
from common import CONTENT, refusal

s3 = boto3.client("s3")
for key in ("reports/a.txt", "reports/2026/100% sure? #1; é+ü=(a)&b.txt"):
    where = {"Bucket": "claims-archive", "Key": key}
    encrypted = {"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": "k", "BucketKeyEnabled": True}
    s3.put_object(**where, **encrypted, Body=CONTENT, Metadata={"author": "an agent"})
    assert s3.get_object(**where)["Body"].read() == CONTENT
    assert s3.get_object(**where, Range="bytes=2-4")["Body"].read() == CONTENT[2:5]
    assert s3.head_object(**where)["ContentLength"] == len(CONTENT)
assert s3.list_objects_v2(Bucket="claims-archive", ContinuationToken="a/b+c=")["KeyCount"] == 6

large, copy = os.urandom(9 << 20), io.BytesIO()  # so both ways go in parts
s3.upload_fileobj(io.BytesIO(large), "claims-archive", "reports/large")
s3.download_fileobj("claims-archive", "reports/large", copy)
assert copy.getvalue() == large

assert "No rule allows GET /salaries" in refusal(s3.get_object, **where | {"Key": "salaries"})
assert "x-amz-copy-source" in refusal(s3.copy_object, **where, CopySource="claims-archive/salaries")
