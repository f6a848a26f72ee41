"""The agent's NetworkPolicy, which confines the runner as the gateway confines the agent."""

from attest.base.net.hosts import as_address
from attest.base.net.proxy import Proxy
from attest.base.net.public import GLOBAL_IPV6, SPECIAL_IPV4, SPECIAL_IPV6
from enclave.config import BundleConfig, NetworkRule
from enclave.export import places
from enclave.export.kubernetes import common
from enclave.export.kubernetes.common import Cluster, Object
from enclave.run.addresses import parse_broker_url


def network_policy(config: BundleConfig, cluster: Cluster, labels: dict[str, str]) -> Object:
    """Return the policy's spec, for the pods with these labels."""
    spec = {
        "podSelector": {"matchLabels": labels},
        "policyTypes": ["Ingress", "Egress"],
        "egress": _egress_rules(config, cluster),
    }
    if config.listen:  # from anywhere, since the enclave decides who gets in
        spec["ingress"] = [{"ports": [_tcp(each.port) for each in config.listen]}]
    return spec


def _egress_rules(config: BundleConfig, cluster: Cluster) -> list[Object]:
    """The ways to DNS, the broker, the proxy and the manifest's hosts, by address and port."""
    # The operator chose these, so the gateway lets them be private.
    wanted = [NetworkRule(*parse_broker_url(url), private=True) for url in cluster.brokers]
    # Calls to a relayed host go to the broker, and the gateway never dials the host itself.
    dialled = [rule for rule in config.network if rule.host not in config.relayed_hosts]
    wanted += dialled
    if (proxy := cluster.proxy) is not None:
        wanted = [rule for rule in wanted if _may_go_directly(rule.host, proxy)]
        wanted.append(NetworkRule(proxy.host, proxy.port, private=True))
    ports: dict[str, set[int]] = {}
    for rule in wanted:
        address = as_address(rule.host)
        kind = "anywhere" if rule.private else "public"
        where = f"{address}/{address.max_prefixlen}" if address else kind
        ports.setdefault(where, set()).add(rule.port)
    rules = [{"to": _peers(to), "ports": [*map(_tcp, sorted(ports[to]))]} for to in sorted(ports)]
    if not cluster.brokers:
        broker = _pods(cluster.broker_namespace, common.BROKER_LABELS)
        rules.insert(0, {"to": [broker], "ports": [_tcp(places.BROKER_PORT)]})
    hosts = [rule.host for rule in (*wanted, *dialled)]
    if not cluster.brokers or not all(map(as_address, hosts)):
        resolver = _pods("kube-system", {"k8s-app": "kube-dns"})
        rules.insert(0, {"to": [resolver], "ports": [{"protocol": "UDP", "port": 53}, _tcp(53)]})
    return rules


def _may_go_directly(host: str, proxy: Proxy) -> bool:
    suffix = host.removeprefix("*")
    covers_one = suffix != host and any(str(each).endswith(suffix) for each in proxy.exceptions)
    return covers_one or not proxy.carries(host)


def _peers(where: str) -> list[Object] | None:
    if where == "anywhere":
        return None  # some network plugins match no pod by an ipBlock
    if where != "public":
        return [{"ipBlock": {"cidr": where}}]
    return [
        {"ipBlock": {"cidr": "0.0.0.0/0", "except": [*map(str, SPECIAL_IPV4)]}},
        {"ipBlock": {"cidr": str(GLOBAL_IPV6), "except": [*map(str, SPECIAL_IPV6)]}},
    ]


def _pods(namespace: str, labels: dict[str, str]) -> Object:
    return {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "podSelector": {"matchLabels": labels},
    }


def _tcp(port: int) -> Object:
    return {"protocol": "TCP", "port": port}
