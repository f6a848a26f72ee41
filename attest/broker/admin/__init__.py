"""The owner's work on a broker: plain async methods, which the admin listener merely exposes."""

from attest.broker.admin.access import AccessAdmin
from attest.broker.admin.approvals import ApprovalAdmin
from attest.broker.admin.auditor import AuditAdmin
from attest.broker.admin.budgets import BudgetAdmin
from attest.broker.admin.clients import ClientAdmin
from attest.broker.admin.hosts import HostAdmin
from attest.broker.admin.jobs import JobAdmin
from attest.broker.admin.leases import LeaseAdmin
from attest.broker.admin.orders import OrderAdmin
from attest.broker.admin.platforms import PlatformAdmin
from attest.broker.admin.policy import PolicyAdmin
from attest.broker.admin.secrets import SecretAdmin
from attest.broker.admin.states import StateAdmin


class Admin(
    AccessAdmin,
    ApprovalAdmin,
    AuditAdmin,
    BudgetAdmin,
    ClientAdmin,
    HostAdmin,
    JobAdmin,
    LeaseAdmin,
    OrderAdmin,
    PlatformAdmin,
    PolicyAdmin,
    SecretAdmin,
    StateAdmin,
):
    """Every change is audited under `actor`, in the transaction that makes it."""
