import json
import ssl

import aiohttp
import openai
import pytest

from enclave.jail.spec import Mount
from enclave.manifest import load_manifest
from sim.model_api import LABEL, ModelApi
from tests.enclave.services.gateway.jailed import jailed
from tests.support import REPOSITORY

KEY = "sk-stand-in-4417"
QUESTION = {"role": "user", "content": "Policy number: P-1\nAmount: 1,840.50 EUR\nUrgent: yes"}
STORED_TURN = b'{"model": "m", "input": "Go on", "previous_response_id": "resp_1"}'
PROPERTIES = {
    "policy_number": {"type": "string"},
    "amount": {"type": "number"},
    "urgent": {"type": ["boolean", "null"]},
    "queue": {"type": "string", "enum": ["fast", "slow"]},
}
TOOL = {
    "type": "function",
    "function": {
        "name": "file_claim",
        "strict": True,
        "parameters": {"type": "object", "properties": PROPERTIES, "required": [*PROPERTIES]},
    },
}


@pytest.fixture
async def api():
    async with ModelApi(KEY, host="127.0.0.1") as api:
        yield api


def trusting(api):
    context = ssl.create_default_context(cadata=api.ca_pem)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context


def client_for(api, key=KEY, trusted=None):
    return openai.AsyncOpenAI(
        api_key=key,
        base_url=f"https://127.0.0.1:{api.port}/v1",
        max_retries=0,
        http_client=openai.DefaultAsyncHttpxClient(
            verify=trusting(trusted or api), trust_env=False
        ),
    )


async def whole(client, **request):
    return await client.chat.completions.create(model="any", **request)


async def streamed(client, **request):
    options = {"model": "any", "stream_options": {"include_usage": True}}
    async with client.chat.completions.stream(**options, **request) as stream:
        assert len([event async for event in stream if event.type == "chunk"]) > 5
        return await stream.get_final_completion()


@pytest.mark.parametrize("ask", [whole, streamed])
async def test_a_tool_is_called_from_the_question_and_its_result_quoted(api, ask):
    async with client_for(api) as client:
        (choice,) = (await ask(client, messages=[QUESTION], tools=[TOOL])).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "file_claim")
        assert json.loads(call.function.arguments) == {
            "policy_number": "P-1",
            "amount": 1840.5,
            "urgent": True,
            "queue": "fast",
        }
        result = {"role": "tool", "tool_call_id": call.id, "content": "filed as no. 7"}
        answer = await ask(client, messages=[QUESTION, choice.message, result], tools=[TOOL])
    assert answer.choices[0].message.content == f"{LABEL} The tools said: filed as no. 7"
    assert answer.choices[0].finish_reason == "stop"
    assert answer.usage.total_tokens > answer.usage.completion_tokens > 0
    assert api.requests == 2


async def respond(client, **request):
    return await client.responses.create(model="any", **request)


async def respond_streamed(client, **request):
    async with client.responses.stream(model="any", **request) as stream:
        pieces = [event.delta async for event in stream if event.type.endswith(".delta")]
        response = await stream.get_final_response()
    assert "".join(pieces) == (response.output_text or response.output[0].arguments)
    return response


@pytest.mark.parametrize("ask", [respond, respond_streamed])
async def test_a_tool_waits_for_the_result_that_gives_its_argument(api, ask):
    def tool(name, argument):
        parameters = {"properties": {argument: {"type": "number"}}, "required": [argument]}
        return {"type": "function", "name": name, "parameters": parameters}

    tools, items, calls = [tool("pay", "net"), tool("deduct", "amount")], [QUESTION], []
    async with client_for(api) as client:
        for result in ('{"net": 1690.5}', "paid"):
            [call] = (await ask(client, input=items, tools=tools)).output
            calls.append((call.name, json.loads(call.arguments)))
            items.append({"type": "function_call", "call_id": call.call_id, "name": call.name})
            items.append({"type": "function_call_output", "call_id": "c", "output": result})
        answer = await ask(client, input=items, tools=tools)
        counted = await client.responses.input_tokens.count(model="any", input=items)
    assert calls == [("deduct", {"amount": 1840.5}), ("pay", {"net": 1690.5})]
    assert answer.output_text == f'{LABEL} The tools said: {{"net": 1690.5}} paid'
    assert answer.usage.input_tokens == counted.input_tokens == 11


async def test_with_no_tool_to_call_it_quotes_the_user(api):
    parts = {"role": "user", "content": [{"type": "text", "text": "Grüße"}]}
    async with client_for(api) as client:
        answer = await whole(client, messages=[parts], tools=[TOOL], tool_choice="none")
    assert answer.choices[0].message.content == f"{LABEL} You said: Grüße"


async def test_a_wrong_key_is_refused_and_neither_key_is_repeated(api):
    async with client_for(api, key=KEY[:-1]) as client:
        with pytest.raises(openai.AuthenticationError) as caught:
            await whole(client, messages=[QUESTION])
    assert caught.value.code == "invalid_api_key"
    assert KEY[:-1] not in str(caught.value)
    assert (api.requests, api.refused) == (0, 1)


async def test_each_stand_in_has_a_ca_of_its_own(api):
    async with client_for(api, trusted=ModelApi(KEY)) as client:
        with pytest.raises(openai.APIConnectionError) as caught:
            await whole(client, messages=[QUESTION])
    assert "CERTIFICATE_VERIFY_FAILED" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    ("path", "key", "body", "expected"),
    [
        ("chat/completions", None, b"{}", (401, "invalid_api_key")),
        ("embeddings", KEY, b"{}", (404, "unknown_url")),
        ("responses", KEY, STORED_TURN, (400, "invalid_request")),
        ("chat/completions", KEY, b"\xff", (400, "invalid_request")),
        ("chat/completions", KEY, b'{"model": "m", "messages": [7]}', (400, "invalid_request")),
    ],
)
async def test_a_bad_request_gets_an_error_in_the_providers_shape(api, path, key, body, expected):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    url = f"https://127.0.0.1:{api.port}/v1/{path}"
    async with (
        aiohttp.ClientSession(headers=headers) as session,
        session.post(url, data=body, ssl=trusting(api)) as response,
    ):
        assert (response.status, (await response.json())["error"]["code"]) == expected


async def test_the_example_agent_triages_its_claims_within_its_manifest(tmp_path):
    manifest = load_manifest(REPOSITORY / "manifests" / "claims-triage")
    pinned = (REPOSITORY / "requirements" / "test-agents.txt").read_text().split()
    assert set(manifest.requirements.read_text().split()) <= set(pinned)
    async with ModelApi(KEY) as api:
        _, blocked = await jailed(
            "import runpy; runpy.run_path('/app/agent.py', run_name='__main__'); report()",
            manifest.network,
            connect_to=[f"api.openai.com:443:127.0.0.1:{api.port}"],
            ca_pem=api.ca_pem,
            env=manifest.agent.env | {manifest.secrets[0].env: KEY},
            mounts=[
                Mount(manifest.folder, "/app"),
                Mount(manifest.measured_folders["/data"], "/data"),
                Mount(tmp_path, "/out", writable=True),
            ],
        )
    assert (api.requests, blocked) == (6, [])
    sections = (tmp_path / "report.md").read_text().split("## ")[1:]
    for section, cover in zip(sections, ["water", "collision", "baggage"], strict=True):
        assert LABEL in section
        assert cover in section
