import anthropic
from common import check_messages

check_messages(
    anthropic.AnthropicVertex(region="europe-west4", project_id="claims"), model="claude@20250101"
)
