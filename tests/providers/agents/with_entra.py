import openai
from azure.identity import DefaultAzureCredential, get_bearer_token_provider
from common import ASK, WORDS

provider = get_bearer_token_provider(
    DefaultAzureCredential(), "https://cognitiveservices.azure.com/.default"
)
client = openai.AzureOpenAI(
    azure_endpoint="https://claims.openai.azure.com",
    api_version="2024-10-21",
    azure_ad_token_provider=provider,
)
assert client.chat.completions.create(**ASK).choices[0].message.content == "one two"
client = openai.OpenAI(base_url="https://claims.openai.azure.com/openai/v1", api_key=provider)
stream = client.responses.create(model="m", input="Count.", stream=True)
assert [event.delta for event in stream] == WORDS
assert provider().startswith("enclave-lease-")
