/* UDP. Gramine hands every datagram to the host, even one for a log collector on loopback.
 *
 * No rule can allow UDP, so only the resolver and the runner's port for denials are reachable.
 * The port counts, since the host answers look-ups and can give any name the runner's address. */
#include "shim.h"

#include <netinet/in.h>
#include <sys/socket.h>

static bool is_the_runners(const struct sockaddr *address, socklen_t length) {
    const struct sockaddr_in *four = (const struct sockaddr_in *)address;
    const struct in6_addr *six = &((const struct sockaddr_in6 *)address)->sin6_addr;
    if (length < sizeof *four) /* both families have the port in one place */
        return false;
    uint16_t port = __builtin_bswap16(four->sin_port);
    if (port != RESOLVER_PORT && port != RUNNER_PORT)
        return false;
    if (address->sa_family == AF_INET)
        return four->sin_addr.s_addr == RUNNER_HOST;
    return length >= offsetof(struct sockaddr_in6, sin6_scope_id) &&
           address->sa_family == AF_INET6 && IN6_IS_ADDR_V4MAPPED(six) &&
           six->s6_addr32[3] == RUNNER_HOST;
}

/* With no address, a datagram goes where `connect` let it. AF_UNSPEC only undoes a `connect`. */
static bool leads_away(const struct sockaddr *address, socklen_t length) {
    if (!address || length < sizeof address->sa_family || address->sa_family == AF_UNSPEC)
        return false; /* Gramine refuses to send to the last two */
    return !is_the_runners(address, length);
}

bool sends_udp_away(const struct frame *call, long fd) {
    const long *a = call->argument;
    const struct mmsghdr *messages = (const struct mmsghdr *)a[1];
    unsigned count = call->number == SYS_sendmmsg ? (unsigned)a[2] : call->number == SYS_sendmsg;
    bool has_address = count || call->number == SYS_connect || (call->number == SYS_sendto && a[4]);
    if (!has_address || gramines_option(fd, SO_TYPE) != SOCK_DGRAM)
        return false;
    if (call->number == SYS_connect)
        return leads_away((void *)a[1], a[2]);
    if (call->number == SYS_sendto)
        return leads_away((void *)a[4], a[5]);
    for (unsigned at = 0; messages && at < count; at++)
        if (leads_away(messages[at].msg_hdr.msg_name, messages[at].msg_hdr.msg_namelen))
            return true;
    return false;
}
