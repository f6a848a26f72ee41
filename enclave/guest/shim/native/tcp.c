/* TCP. The host can read and join its own loopback, so the supervisor keeps the agent's.
 *
 * A socket begins as Gramine's, and `bind` only reserves its address at the supervisor. It becomes
 * a stream like a pipe at `listen`, or at a `connect` that the supervisor does not send ELSEWHERE. */
#include "shim.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

/* The options that are on or off, in the order of their bits here and in `network.py`. */
static const int switches[][2] = {
    {SOL_SOCKET, SO_REUSEADDR}, {SOL_SOCKET, SO_REUSEPORT}, {IPPROTO_IPV6, IPV6_V6ONLY},
    {SOL_SOCKET, SO_KEEPALIVE}, {IPPROTO_TCP, TCP_NODELAY},
};

static int switch_bit(int level, int option) {
    for (unsigned index = 0; index < sizeof switches / sizeof *switches; index++)
        if (switches[index][0] == level && switches[index][1] == option)
            return 1 << index;
    return 0;
}

int gramines_option(long fd, int option) {
    int value = 0, length = sizeof value;
    CALL(getsockopt, fd, SOL_SOCKET, option, &value, &length);
    return value;
}

/* Asks Gramine, so it also knows a socket that was made without the shim. NULL if it is not TCP. */
struct description *as_tcp(long fd) {
    struct description *it = shared(fd);
    if (it)
        return it->tcp.family ? it : NULL;
    int family = gramines_option(fd, SO_DOMAIN);
    if ((family != AF_INET && family != AF_INET6) || gramines_option(fd, SO_TYPE) != SOCK_STREAM)
        return NULL;
    if (fd >= MAX_DESCRIPTORS)
        stop("enclave: a socket's descriptor is beyond `open_files`. Stopping.\n");
    lock();
    (it = describe(fd))->tcp.family = family;
    unlock();
    return it;
}

/* Hands a value to the caller as the kernel does: cut to its room, and with the whole length. */
static long give(const void *value, long length, void *out, socklen_t *room) {
    if (!out || !room)
        return -EFAULT;
    memcpy(out, value, length < *room ? length : *room);
    *room = length;
    return 0;
}

/* `bind`, `listen` or `connect`. The last two make it a stream. */
static long address_call(const struct frame *call, struct description *it, long operation) {
    long length = operation == OP_LISTEN ? 0 : (unsigned)call->argument[2];
    if (length > (long)sizeof(struct sockaddr_storage) || (length && !call->argument[1]))
        return call->argument[1] ? -EINVAL : -EFAULT;
    lock();
    long id = ask_locked(&(struct request){operation, it->tcp.id, it->tcp.family, it->tcp.options,
                                           .data = (void *)call->argument[1], length});
    if (id == ELSEWHERE && it->tcp.id) /* Gramine's socket gets an address of its own */
        ASK_LOCKED(RELEASE, it->tcp.id);
    if (id > 0 || id == ELSEWHERE)
        it->tcp.id = id > 0 ? id : 0;
    if (id > 0 && operation != OP_BIND && it->kind != STREAM) {
        long stand_in = attach(id);
        if (stand_in >= 0) {
            take_over(it, id, stand_in);
            watch_again(it, EPOLL_CTL_ADD);
        } else {
            ASK_LOCKED(RELEASE, id);
            it->tcp.id = 0;
            id = stand_in;
        }
    }
    unlock();
    return id == ELSEWHERE ? PASS : id < 0 ? id : 0;
}

static long accept_once(long fd, struct description *listener, const long *a, long flags) {
    struct sockaddr_in6 peer;
    struct request accept = {OP_ACCEPT, listener->id, .answer = &peer, .room = sizeof peer};
    lock();
    long id = ask_locked(&accept);
    if (accept.extra)
        take_back_signal(fd, listener);
    long new = id < 0 ? id : open_stream(id, S_IFSOCK, flags | O_RDWR);
    if (new >= 0) {
        described(new)->tcp = listener->tcp;
        described(new)->tcp.id = id;
        give(&peer, peer.sin6_family == AF_INET ? sizeof(struct sockaddr_in) : sizeof peer,
             (void *)a[1], (socklen_t *)a[2]);
    }
    unlock();
    return new;
}

static long accept_call(const struct frame *call, long fd, struct description *it) {
    long flags = call->number == SYS_accept4 ? (int)call->argument[3] : 0, result;
    if (it->kind != STREAM || flags & ~(SOCK_CLOEXEC | SOCK_NONBLOCK))
        return -EINVAL;
    unsigned long mask = set_signal_mask(~0UL);
    while ((result = accept_once(fd, it, call->argument, flags)) == -EAGAIN && is_blocking(fd))
        if ((result = await_readable(fd, mask)) < 0)
            break;
    set_signal_mask(mask);
    return result;
}

static long name_call(const struct frame *call, long id) {
    struct sockaddr_in6 name;
    long length = ASK(NAME, id, call->number == SYS_getpeername, .answer = &name, sizeof name);
    return length < 0 ? length
                      : give(&name, length, (void *)call->argument[1], (void *)call->argument[2]);
}

/* Notes the options that matter inside. A stream accepts any other, to no effect. */
static long set_option(struct description *it, int level, int option, void *value, int length) {
    int bit = switch_bit(level, option);
    bool is_timeout = level == SOL_SOCKET && (option == SO_RCVTIMEO || option == SO_SNDTIMEO);
    struct timeval *time = value;
    if ((bit || is_timeout) && (!value || length < (int)(bit ? sizeof(int) : sizeof *time)))
        return -EINVAL;
    if (level == SOL_SOCKET && option == SO_LINGER && it->kind == STREAM) {
        struct linger *linger = value; /* with no time, it makes `close` a reset */
        if (!value || length < (int)sizeof *linger)
            return -EINVAL;
        return ASK(LINGER, it->id, linger->l_onoff && !linger->l_linger);
    }
    if (bit)
        it->tcp.options = *(int *)value ? it->tcp.options | bit : it->tcp.options & ~bit;
    if (is_timeout)
        it->tcp.timeout[option == SO_SNDTIMEO] = milliseconds(time->tv_sec, time->tv_usec * 1000);
    return it->kind == STREAM ? 0 : PASS;
}

static long get_option(struct description *it, int level, int option, void *out, socklen_t *room) {
    int bit = switch_bit(level, option), value = !!(it->tcp.options & bit);
    long timeout = it->tcp.timeout[option == SO_SNDTIMEO];
    struct sockaddr_in6 peer;
    switch (level == SOL_SOCKET ? option : -1) {
    case SO_RCVTIMEO: case SO_SNDTIMEO:
        return give(&(struct timeval){timeout / 1000, timeout % 1000 * 1000},
                    sizeof(struct timeval), out, room);
    case SO_DOMAIN: value = it->tcp.family; break;
    case SO_TYPE: value = SOCK_STREAM; break;
    case SO_PROTOCOL: value = IPPROTO_TCP; break;
    case SO_ERROR: value = 0; break; /* `connect` never returns before it knows */
    case SO_RCVLOWAT: value = 1; break;
    case SO_RCVBUF: case SO_SNDBUF: value = PIPE_BYTES; break;
    case SO_ACCEPTCONN:
        value = ASK(NAME, it->id, true, .answer = &peer, sizeof peer) == -ENOTCONN;
        break;
    default:
        if (!bit)
            return -ENOPROTOOPT;
    }
    return give(&value, sizeof value, out, room);
}

/* Returns PASS for what `sockets.c` does as for any other socket. */
long tcp_call(const struct frame *call, long fd, struct description *it) {
    const long *a = call->argument;
    switch (call->number) {
    case SYS_bind:
        return address_call(call, it, OP_BIND);
    case SYS_listen:
        return address_call(call, it, OP_LISTEN);
    case SYS_connect:
        if (it->kind == STREAM)
            return -EISCONN;
        /* It is made at once, but Linux never says so to a caller that does not block. */
        return address_call(call, it, OP_CONNECT) ?: is_blocking(fd) ? 0 : -EINPROGRESS;
    case SYS_accept: case SYS_accept4:
        return accept_call(call, fd, it);
    case SYS_getsockname:
        return it->tcp.id ? name_call(call, it->tcp.id) : PASS;
    case SYS_getpeername:
        return it->kind == STREAM ? name_call(call, it->id) : PASS;
    case SYS_setsockopt:
        return set_option(it, a[1], a[2], (void *)a[3], a[4]);
    default: /* getsockopt */
        return it->kind == STREAM ? get_option(it, a[1], a[2], (void *)a[3], (void *)a[4]) : PASS;
    }
}
