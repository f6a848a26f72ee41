import openai
import pydantic
from common import SAID, SCHEMA, TOKEN, URL, overspend, refusal

client = openai.OpenAI(base_url=f"{URL}/v1", api_key=TOKEN, max_retries=0)
azure = openai.AzureOpenAI(azure_endpoint=URL, api_key=TOKEN, api_version="2024-10-21")
chat, ask = client.chat.completions.create, {"model": "small", "messages": SAID}

answer = chat(**ask).choices[0].message
assert answer.content == "Hello."
assert [chunk.choices[0].delta.content for chunk in chat(**ask, stream=True)] == ["Hello."]
assert [*chat(**ask, stream=True, stream_options={"include_usage": True})][-1].usage.total_tokens
assert azure.chat.completions.create(**ask).usage.total_tokens == 42

call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
turns = [*SAID, answer, answer.model_dump() | {"tool_calls": [call]}]
turns.append({"role": "tool", "tool_call_id": "1", "content": "Rain."})
tool = openai.pydantic_function_tool(pydantic.create_model("weather", city=(str, ...)))
chat(model="small", messages=turns, tools=[tool])

first = client.responses.create(model="small", input="Hi.")
tool = {"type": "function", "name": "weather", "parameters": SCHEMA}
events = client.responses.create(model="small", input=first.output, tools=[tool], stream=True)
assert [*events][-1].response.output_text == "Hello."
assert client.embeddings.create(model="small", input=["a", "b"]).usage.total_tokens == 30

assert "No rule allows the model large" in refusal(chat, **ask | {"model": "large"})
assert "`context_window`" in refusal(
    client.responses.create, model="small", previous_response_id="r"
)
batch = {"input_file_id": "f", "endpoint": "/v1/chat/completions", "completion_window": "24h"}
assert "cannot meter POST /v1/batches" in refusal(client.batches.create, **batch)
overspend(lambda cap: chat(**ask, max_completion_tokens=cap))
