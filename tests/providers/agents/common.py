"""What the agents in this folder share. Each uses an SDK as its own manual says to."""

ASK = {"model": "m", "messages": [{"role": "user", "content": "Count."}], "max_tokens": 9}
ARN = "arn:aws:bedrock:eu-central-1:123456789012:inference-profile/eu.anthropic.claude-v1:0"
CONTENT = b"A file's content.\n" * 9999
WORDS = ["one", "two"]


def refusal(call, *arguments, **options):
    """The message of the error that the SDK raises."""
    try:
        call(*arguments, **options)
    except Exception as error:  # noqa: BLE001 (each SDK has its own)
        return str(error)
    raise AssertionError("The call passed.")


def check_messages(client, **changes):
    assert client.messages.create(**ASK | changes).content[0].text == "one two"
    with client.messages.stream(**ASK | changes) as stream:
        assert list(stream.text_stream) == WORDS


def check_generating(client):
    ask = {"model": "m", "contents": "Count."}
    assert client.models.generate_content(**ask).text == "one two"
    assert [chunk.text for chunk in client.models.generate_content_stream(**ask)] == WORDS
    assert client.models.count_tokens(**ask).total_tokens == 3
    assert client.models.embed_content(**ask).embeddings[0].values == [0.5]
