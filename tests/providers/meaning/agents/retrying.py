"""Makes one call with an SDK that gives up on each try after a second, and tries again."""

import os

from common import SAID, TOKEN, URL, refusal

if os.environ["SDK"] == "openai":
    import openai

    client = openai.OpenAI(base_url=f"{URL}/v1", api_key=TOKEN, timeout=1, max_retries=9)
    said = refusal(client.chat.completions.create, model="small", messages=SAID)
else:
    import boto3
    from botocore.config import Config

    session = boto3.Session(TOKEN, "unused", region_name="eu-central-1")
    config = Config(read_timeout=1, retries={"max_attempts": 9})
    client = session.client("bedrock-runtime", endpoint_url=URL, config=config)
    said = refusal(client.converse, modelId="small")
assert "has already been made" in said, said
