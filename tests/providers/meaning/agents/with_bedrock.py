import json

import boto3
from botocore.config import Config
from common import SAID, SCHEMA, TOKEN, URL, overspend, refusal

session = boto3.Session(TOKEN, "unused", region_name="eu-central-1")
once = Config(retries={"total_max_attempts": 1})
client = session.client("bedrock-runtime", endpoint_url=URL, config=once)
ask = {"modelId": "small", "messages": [{"role": "user", "content": [{"text": "Hi."}]}]}

assert client.converse(**ask)["usage"]["totalTokens"] == 42
used = {"toolUseId": "1", "name": "weather", "input": {"city": "Oslo"}}
result = {"toolUseId": "1", "content": [{"json": {"is": "rain"}}]}
events = client.converse_stream(
    modelId="small",
    messages=[
        {"role": "assistant", "content": [{"toolUse": used}]},
        {"role": "user", "content": [{"toolResult": result}, {"cachePoint": {"type": "default"}}]},
    ],
    toolConfig={"tools": [{"toolSpec": {"name": "weather", "inputSchema": {"json": SCHEMA}}}]},
)
assert [*events["stream"]][-1]["metadata"]["usage"]["outputTokens"] == 12
for body in [
    {"anthropic_version": "bedrock-2023-05-31", "messages": SAID, "max_tokens": 99},
    {"prompt": "Hi.", "max_gen_len": 99},
]:
    native = {"modelId": "small", "body": json.dumps(body)}
    assert b"Hello." in client.invoke_model(**native)["body"].read()
    events = client.invoke_model_with_response_stream(**native)["body"]
    assert b"invocationMetrics" in [*events][-1]["chunk"]["bytes"]

assert "No rule allows the model large" in refusal(client.converse, **ask | {"modelId": "large"})
overspend(lambda cap: client.converse(**ask, inferenceConfig={"maxTokens": cap}))
