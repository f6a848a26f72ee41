from common import TOKEN, URL, overspend, refusal
from google import genai
from google.genai import types


def weather(city: str) -> str:
    """The weather in a city."""
    return "Rain."


client = genai.Client(api_key=TOKEN, http_options={"base_url": URL})
generate, ask = client.models.generate_content, {"model": "small", "contents": "Hi."}

assert generate(**ask).usage_metadata.thoughts_token_count == 10
assert [chunk.text for chunk in client.models.generate_content_stream(**ask)] == ["Hello."] * 2
turns = [
    "Hi.",
    types.ModelContent(types.Part.from_function_call(name="weather", args={"city": "Oslo"})),
    types.UserContent(types.Part.from_function_response(name="weather", response={"is": "rain"})),
    types.Part.from_bytes(data=b"\x89PNG", mime_type="image/png"),
]
config = {"tools": [weather], "system_instruction": "Be brief.", "max_output_tokens": 99}
generate(model="small", contents=turns, config=config | {"thinking_config": {"thinking_budget": 9}})
assert client.models.embed_content(**ask).embeddings[0].values == [0.5]

assert "No rule allows the model large" in refusal(generate, model="large", contents="Hi.")
assert "run at the provider" in refusal(generate, **ask, config={"tools": [{"google_search": {}}]})
overspend(lambda cap: generate(**ask, config={"max_output_tokens": cap}))
