import anthropic
from common import SAID, SCHEMA, TOKEN, URL, overspend, refusal

client = anthropic.Anthropic(base_url=URL, api_key=TOKEN, max_retries=0)
create, ask = client.messages.create, {"model": "small", "messages": SAID, "max_tokens": 99}

answer = create(**ask)
assert answer.usage.cache_read_input_tokens == 15
with client.messages.stream(**ask) as stream:
    assert stream.get_final_text() == "Hello."
    streamed = stream.get_final_message()
used = {"type": "tool_use", "id": "1", "name": "weather", "input": {"city": "Oslo"}}
turns = [
    *SAID,
    {"role": "assistant", "content": [*answer.content, *streamed.content, used]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "Rain."}]},
]
client.beta.messages.create(
    **ask | {"messages": turns},
    system=[{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}],
    tools=[{"name": "weather", "input_schema": SCHEMA}],
)

assert "No rule allows the model large" in refusal(create, **ask | {"model": "large"})
search = {"type": "web_search_20250305", "name": "web_search"}
assert "run at the provider" in refusal(create, **ask, tools=[search])
assert "cannot meter" in refusal(client.messages.batches.create, requests=[])
overspend(lambda cap: create(**ask | {"max_tokens": cap}))
