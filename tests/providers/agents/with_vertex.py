import google.auth
from common import check_generating
from google import genai
from google.auth.transport.requests import AuthorizedSession

check_generating(genai.Client(vertexai=True, location="europe-west4"))

# Google Cloud's clients ask for no token, and sign one themselves.
credentials, project = google.auth.default()
session = AuthorizedSession(
    credentials.with_always_use_jwt_access(True), default_host="aiplatform.googleapis.com"
)
model = f"v1/projects/{project}/locations/europe-west4/publishers/google/models/m"
reply = session.post(f"https://europe-west4-aiplatform.googleapis.com/{model}:countTokens", json={})
assert reply.request.headers["Authorization"].startswith("Bearer eyJ")
assert reply.json() == {"totalTokens": 3}
