import openai
from common import ASK, CONTENT, WORDS, refusal

client = openai.OpenAI()
assert client.chat.completions.create(**ASK).choices[0].message.content == "one two"
stream = client.chat.completions.create(**ASK, stream=True)
assert [chunk.choices[0].delta.content for chunk in stream] == WORDS
stream = client.responses.create(model="m", input="Count.", stream=True)
assert [event.delta for event in stream] == WORDS
assert client.embeddings.create(model="m", input="a").data[0].embedding == [0.5]
assert client.audio.transcriptions.create(model="m", file=("a.wav", CONTENT)).text == "one two"
assert len(client.audio.speech.create(model="m", voice="alloy", input="a").content) == 1024
assert [model.id for model in client.models.list()] == ["id-1"]

file = client.files.create(file=("a.jsonl", CONTENT), purpose="batch")
assert CONTENT in client.files.content(file.id).content
assert client.files.list(after="id-0", limit=1).data[0].id == "id-1"
batch = client.batches.create(
    input_file_id=file.id, endpoint="/v1/chat/completions", completion_window="24h"
)
assert client.batches.retrieve(batch.id).id == client.batches.cancel(batch.id).id
assert client.files.delete(file.id).id == "id-1"

with client.realtime.connect(model="m") as session:
    session.send({"type": "response.create"})
    assert session.recv().error.type == "response.create"
assert "No rule allows POST /v1/realtime/client_secrets" in refusal(
    client.realtime.client_secrets.create
)
