import json

import boto3
from common import ARN, WORDS, refusal

client = boto3.client("bedrock-runtime")
messages = [{"role": "user", "content": [{"text": "Count."}]}]
for model in ("anthropic.claude-3-haiku-20240307-v1:0", ARN):
    reply = client.converse(modelId=model, messages=messages)
    assert reply["output"]["message"]["content"] == [{"text": "one two"}]
    stream = client.converse_stream(modelId=model, messages=messages)["stream"]
    deltas = [event["contentBlockDelta"] for event in stream if "contentBlockDelta" in event]
    assert [each["delta"]["text"] for each in deltas] == WORDS
    assert json.load(client.invoke_model(modelId=model, body=b"{}")["body"])["type"] == "message"
error = refusal(client.list_async_invokes)
assert "(call-not-allowed)" in error
assert "No rule allows GET /async-invoke" in error
