"""Checking which attested agent answers at an address, before sending it anything.

service = Service("https://triage.example.com", broker="identity.json", client="ops.pem")
print(service.verify().measurement)                      # or raises Refused
client = httpx.Client(transport=service.transport(httpx))
"""

from attest.services.service import Service
from attest.services.statement import AttestedService
from attest.services.tls import ServiceRefused

__all__ = ["AttestedService", "Service", "ServiceRefused"]
