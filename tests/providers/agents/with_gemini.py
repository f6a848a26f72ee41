import asyncio
import io

from common import check_generating, refusal
from google import genai

client = genai.Client()
check_generating(client)
size = 9 << 20  # two chunks
file = client.files.upload(file=io.BytesIO(bytes(size)), config={"mime_type": "video/mp4"})
assert file.size_bytes == size
assert client.files.get(name=file.name).name == client.files.list()[0].name
client.files.delete(name=file.name)
batch = client.batches.create(model="m", src=[{"contents": [{"parts": [{"text": "Count."}]}]}])
assert client.batches.get(name=batch.name).name == "batches/a"
assert "No rule allows GET /v1/cachedContents" in refusal(client.caches.list)


async def asynchronously():
    config = {"mime_type": "text/plain"}
    assert (await client.aio.files.upload(file=io.BytesIO(b"abc"), config=config)).size_bytes == 3
    async with client.aio.live.connect(model="m") as session:
        await session.send_realtime_input(text="Count.")
        assert [message.text async for message in session.receive()] == ["one two"]


asyncio.run(asynchronously())
