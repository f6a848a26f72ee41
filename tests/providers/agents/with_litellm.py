import asyncio

import litellm
from common import ARN, ASK, CONTENT

litellm.telemetry = False
MODELS = {
    "openai/gpt-4o-mini": {},
    "anthropic/claude-sonnet-4-5": {},
    "gemini/gemini-2.5-flash": {},
    "bedrock/anthropic.claude-3-haiku-20240307-v1:0": {},
    f"bedrock/converse/{ARN}": {},
    "vertex_ai/gemini-2.5-flash": {"vertex_location": "europe-west4"},
    "azure/small": {"api_base": "https://claims.openai.azure.com", "api_version": "2024-10-21"},
}
for model, options in MODELS.items():
    ask = {"model": model, "messages": ASK["messages"], **options}
    assert litellm.completion(**ask).choices[0].message.content == "one two", model
    deltas = [chunk.choices[0].delta.content for chunk in litellm.completion(**ask, stream=True)]
    assert "".join(filter(None, deltas)) == "onetwo", model
for model in ("openai/text-embedding-3-small", "gemini/gemini-embedding-001"):
    assert litellm.embedding(model=model, input=["a"]).data[0]["embedding"] == [0.5], model

file = litellm.create_file(file=("a.jsonl", CONTENT), purpose="batch", custom_llm_provider="openai")
batch = litellm.create_batch("24h", "/v1/chat/completions", file.id, custom_llm_provider="openai")
assert batch.id == "id-1"
file = litellm.create_file(("a.txt", CONTENT), "user_data", custom_llm_provider="gemini")
assert file.bytes == len(CONTENT)
reply = asyncio.run(litellm.acompletion("anthropic/claude-sonnet-4-5", ASK["messages"]))
assert reply.choices[0].message.content == "one two"
