import anthropic
from common import check_messages

check_messages(anthropic.AnthropicVertex(region="europe-west4"), model="claude@20250101")
