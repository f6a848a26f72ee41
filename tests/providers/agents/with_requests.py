import os

import requests

key = os.environ["MAPS_KEY"]
reply = requests.get("https://maps.example.com/geocode", {"key": key, "address": "1 High St"})
assert reply.text.startswith("/geocode?address=1+High+St&key=***"), reply.text

keys = {"DD-API-KEY": os.environ["DD_API_KEY"], "DD-APPLICATION-KEY": os.environ["DD_APP_KEY"]}
assert requests.get("https://metrics.example.com/api/v1/query", headers=keys).ok

client = ("triage", os.environ["CLIENT_SECRET"])
form = {"grant_type": "client_credentials"}
token = requests.post("https://login.example.com/oauth2/token", form, auth=client).json()
path, bearer = "/projects/group%2Fname/orders", {"Authorization": f"Bearer {token['access_token']}"}
assert requests.get(f"https://orders.example.com{path}", headers=bearer).text == path
