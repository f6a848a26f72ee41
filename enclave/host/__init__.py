"""This machine as an attester: its enrolment with a broker, and its sources of quotes."""

from enclave.host.quotes import QuoteSource
from enclave.host.sgx import SimulatedSgx
from enclave.host.tpm.source import Tpm

# A simulated TEE goes by the name of its kind. Real SGX has no entry, because an enclave asks the
# processor itself.
QUOTE_SOURCES: dict[str, type[QuoteSource]] = {"sgx": SimulatedSgx, "tpm": Tpm}
