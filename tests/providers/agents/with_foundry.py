import anthropic
from common import check_messages

check_messages(anthropic.AnthropicFoundry(resource="claims"))
