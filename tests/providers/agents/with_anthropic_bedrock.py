import anthropic
from common import ARN, check_messages

check_messages(anthropic.AnthropicBedrock(), model=ARN)
