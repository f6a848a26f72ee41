"""Uses each kind of secret and a sealed input, and seals what it saw."""

import http.client
import json
import os
import sys
from pathlib import Path

model = http.client.HTTPSConnection("api.example.com")
question = {"role": "user", "content": Path("/data/question.txt").read_text()}
model.request(
    "POST",
    "/v1/chat/completions",
    json.dumps({"model": os.environ["MODEL"], "messages": [question]}),
    {"Authorization": f"Bearer {os.environ['MODEL_KEY']}"},
)
seen = {
    "args": sys.argv[1:],
    "password": os.environ["PASSWORD"],
    "signing-key": Path("/run/secrets/signing-key").read_text(),
    "answer": json.load(model.getresponse())["choices"][0]["message"]["content"],
}
Path("/out/seen.json").write_text(json.dumps(seen))
