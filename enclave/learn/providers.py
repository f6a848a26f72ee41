"""The model providers whose variables `learn` knows, and whose keys it proposes to relay."""

import re
from typing import NamedTuple

_CHAT = ("POST /v1/chat/completions",)


class Provider(NamedTuple):
    """One way to authenticate to one provider."""

    name: str
    hosts: str  # a regular expression
    words: str  # another: a project whose code or dependencies have one may use this provider
    keys: tuple[str, ...]  # variables, any of which may be relayed
    calls: tuple[str, ...]  # the usual ones, for a client whose requests cannot be seen
    settings: tuple[str, ...] = ()  # variables that are not secret
    kind: str | None = None  # of the relay, unless the key is simply sent
    companions: tuple[str, ...] = ()  # secret variables that the relay makes needless
    token_hosts: tuple[str, ...] = ()  # and hosts

    def serves(self, host: str) -> bool:
        return bool(re.fullmatch(self.hosts, host))

    @property
    def variables(self) -> tuple[str, ...]:
        return (*self.keys, *self.companions, *self.settings)


_AZURE = Provider(
    "Azure OpenAI",
    r"[a-z0-9-]+\.(openai|cognitiveservices|services\.ai)\.azure\.com",
    "azure",
    ("AZURE_OPENAI_API_KEY", "AZURE_API_KEY"),
    ("POST /openai/deployments/*/chat/completions", "POST /openai/v1/chat/completions"),
    ("AZURE_OPENAI_ENDPOINT", "OPENAI_API_VERSION", "AZURE_API_BASE", "AZURE_API_VERSION"),
)
_BEDROCK = Provider(
    "Amazon Bedrock",
    r"bedrock-runtime\.[a-z0-9-]+\.amazonaws\.com",
    "bedrock",
    ("AWS_BEARER_TOKEN_BEDROCK",),
    ("POST /model/*/converse", "POST /model/*/converse-stream", "POST /model/*/invoke"),
    ("AWS_REGION", "AWS_DEFAULT_REGION"),
)

PROVIDERS = (
    Provider(
        "OpenAI",
        r"([a-z]+\.)?api\.openai\.com",
        "openai|crewai|litellm|llama.index",
        ("OPENAI_API_KEY",),
        (*_CHAT, "POST /v1/responses"),
        ("OPENAI_BASE_URL", "OPENAI_API_BASE", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"),
    ),
    Provider(
        "Anthropic",
        r"api\.anthropic\.com",
        "anthropic|claude.agent",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        ("POST /v1/messages",),
        ("ANTHROPIC_BASE_URL",),
    ),
    Provider(
        "Gemini",
        r"generativelanguage\.googleapis\.com",
        "gemini|genai|generativeai",
        ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        ("POST /v1beta/models/*:generateContent", "POST /v1beta/models/*:streamGenerateContent"),
    ),
    Provider("Mistral", r"api\.mistral\.ai", "mistral", ("MISTRAL_API_KEY",), _CHAT),
    Provider("xAI", r"api\.x\.ai", r"\bxai", ("XAI_API_KEY",), _CHAT),
    Provider(
        "Cohere",
        r"api\.cohere\.(com|ai)",
        r"cohere\b",
        ("CO_API_KEY", "COHERE_API_KEY"),
        ("POST /v2/chat",),
    ),
    Provider(
        "Groq", r"api\.groq\.com", "groq", ("GROQ_API_KEY",), ("POST /openai/v1/chat/completions",)
    ),
    Provider(
        "OpenRouter",
        r"openrouter\.ai",
        "openrouter",
        ("OPENROUTER_API_KEY",),
        ("POST /api/v1/chat/completions",),
    ),
    Provider(
        "DeepSeek",
        r"api\.deepseek\.com",
        "deepseek",
        ("DEEPSEEK_API_KEY",),
        ("POST /chat/completions", *_CHAT),
    ),
    _AZURE,
    _AZURE._replace(
        keys=("AZURE_CLIENT_SECRET",),
        settings=(*_AZURE.settings, "AZURE_TENANT_ID", "AZURE_CLIENT_ID"),
        kind="oauth2",
        token_hosts=("login.microsoftonline.com",),
    ),
    _BEDROCK,
    _BEDROCK._replace(
        keys=("AWS_ACCESS_KEY_ID",),
        kind="aws-sigv4",
        companions=("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    ),
    Provider(
        "Vertex AI",
        r"([a-z0-9-]+-)?aiplatform\.googleapis\.com",
        "vertex|aiplatform",
        ("GOOGLE_APPLICATION_CREDENTIALS",),
        tuple(
            f"POST /{version}/projects/*/locations/*/publishers/*/models/*:{verb}"
            for version in ("v1", "v1beta1")
            for verb in ("generateContent", "streamGenerateContent")
        ),
        ("GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION", "GOOGLE_GENAI_USE_VERTEXAI"),
        kind="google",
        token_hosts=("oauth2.googleapis.com",),
    ),
)

KEYS = {name for each in PROVIDERS for name in (*each.keys, *each.companions)}
SETTINGS = {name for each in PROVIDERS for name in each.settings}
