import anthropic
from common import ASK, CONTENT, check_messages, refusal

client = anthropic.Anthropic()
check_messages(client)
assert client.messages.count_tokens(model="m", messages=ASK["messages"]).input_tokens == 3
assert [model.id for model in client.models.list()] == ["id-1"]
file = client.beta.files.upload(file=("a.pdf", CONTENT))
assert CONTENT in client.beta.files.download(file.id).read()
batch = client.messages.batches.create(requests=[{"custom_id": "a", "params": ASK}])
assert [each.custom_id for each in client.messages.batches.results(batch.id)] == ["a"]
assert "No rule allows GET /v1/models/m" in refusal(client.models.retrieve, "m")
