/* Sockets. They are Gramine's, except for those of tcp.c, and a pair that is unused at a fork.
 *
 * Such a pair is there for the child, whose own children may write to it too, so the supervisor
 * takes it over. One that only wakes an event loop is in use by then, and stays fast. */
#include "shim.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#define SOCKET_TYPE 0xf /* the bits that are not flags */

void note_use(long fd) {
    struct description *it = described(fd);
    if (it && it->pair) {
        lock(); /* a fork may be taking it over */
        it->pair = 0;
        unlock();
    }
}

static long make_pair(const struct frame *call) {
    int *ends = (int *)call->argument[3];
    lock();
    long result = pass_on(call);
    if (result == 0 && ends[0] < MAX_DESCRIPTORS && ends[1] < MAX_DESCRIPTORS)
        describe(ends[0])->pair = describe(ends[1])->pair = ++state.pairs;
    unlock();
    return result;
}

/* Gramine says EACCES when the host has no descriptor left for it. */
static long make_socket(const struct frame *call) {
    long result = call->number == SYS_socketpair ? make_pair(call) : pass_on(call);
    return result == -EACCES ? REFUSE(DESCRIPTOR_LIMIT) : result;
}

/* Makes one of Gramine's sockets the supervisor's stream `id`. Needs the lock. */
void take_over(struct description *it, long id, long stand_in) {
    replace_stand_in(it, stand_in);
    *it = (struct description){id, .descriptors = it->descriptors, STREAM, S_IFSOCK, O_RDWR,
                               .is_edge_triggered = it->watch.event.events & EPOLLET,
                               .tcp = it->tcp, it->watch};
}

/* Needs the lock. */
void share_socket_pairs(void) {
    struct description *end = state.descriptions + MAX_DESCRIPTORS + 1;
    for (struct description *one = state.descriptions; one < end; one++) {
        for (struct description *other = one + 1; one->pair && other < end; other++) {
            if (other->pair != one->pair || !one->descriptors || !other->descriptors)
                continue;
            struct request made = {.operation = OP_SOCKETPAIR};
            long id = ask_locked(&made);
            take_over(one, id, attach(id));
            take_over(other, made.extra, attach(made.extra));
        }
        one->pair = 0;
    }
}

static bool passes_descriptors(const struct msghdr *message) {
    struct cmsghdr *first = message ? CMSG_FIRSTHDR(message) : NULL;
    return first && first->cmsg_level == SOL_SOCKET && first->cmsg_type == SCM_RIGHTS;
}

static long shared_socket_call(const struct frame *call, long fd, long id) {
    const long *a = call->argument;
    struct msghdr *message = (struct msghdr *)a[1];
    switch (call->number) {
    case SYS_recvfrom:
        if (a[5])
            *(socklen_t *)a[5] = 0;
        /* fall through */
    case SYS_sendto:
        return transfer(fd, call->number == SYS_sendto, (char *)a[1], a[2], OWN_OFFSET, (int)a[3]);
    case SYS_recvmsg:
        message->msg_namelen = message->msg_controllen = message->msg_flags = 0;
        /* fall through */
    case SYS_sendmsg:
        return transfer_vector(fd, call->number == SYS_sendmsg, message->msg_iov,
                               message->msg_iovlen, OWN_OFFSET, (int)a[2]);
    case SYS_shutdown:
        return (unsigned)a[1] > SHUT_RDWR ? -EINVAL : ASK(SHUTDOWN, id, (int)a[1]);
    case SYS_getpeername: /* the stand-in's own name is empty, as a pair's names are */
        return CALL(getsockname, fd, a[1], a[2]);
    case SYS_getsockname: case SYS_getsockopt: case SYS_setsockopt:
        return PASS;
    }
    return -EOPNOTSUPP;
}

/* Gramine learns that a connection was made only in poll, and until then calls that an error. */
static void notice_connection(long fd) {
    CALL(poll, &((struct pollfd){fd, POLLOUT, 0}), 1, 0);
}

static long socket_option(const struct frame *call) {
    int option = call->argument[2], *value = (int *)call->argument[3];
    socklen_t *length = (socklen_t *)call->argument[4];
    long result = pass_on(call);
    if (result == -ENOPROTOOPT && option == SO_RCVLOWAT && *length == sizeof *value) {
        *value = 1; /* or gRPC would log an error for each connection */
        return 0;
    }
    if (result < 0 || option != SO_ERROR || *length < sizeof *value || *value != EINPROGRESS)
        return result;
    notice_connection((int)call->argument[0]);
    if ((result = pass_on(call)) == 0 && *value == EINPROGRESS)
        *value = 0;
    return result;
}

/* Gramine gives a unix socket no file, which programs look for and remove. */
static long bind_with_file(const struct frame *call) {
    const struct sockaddr_un *address = (struct sockaddr_un *)call->argument[1];
    long length = (int)call->argument[2] - (long)offsetof(struct sockaddr_un, sun_path);
    char path[sizeof address->sun_path + 1] = {0};
    if (length > 0 && length < (long)sizeof path && address && address->sun_family == AF_UNIX)
        memcpy(path, address->sun_path, length);
    long made = *path ? SHIMMED(mknod, path, S_IFSOCK | 0777) : 0;
    if (made < 0)
        return made == -EEXIST ? -EADDRINUSE : made;
    long result = CALL(own_bind, call->argument[0], address, call->argument[2]);
    if (*path && result < 0)
        SHIMMED(unlink, path);
    return result;
}

long socket_call(struct frame *call) {
    const long *a = call->argument;
    long fd = (int)a[0], result;
    struct description *it;
    switch (call->number) {
    case SYS_socket: case SYS_socketpair:
        if ((int)a[0] == AF_UNIX && (a[1] & SOCKET_TYPE) != SOCK_STREAM)
            return REFUSE(UNIX_DATAGRAM);
        return make_socket(call);
    case SYS_sendmsg:
        if (passes_descriptors((struct msghdr *)a[1]))
            return REFUSE(PASSED_DESCRIPTOR);
        /* fall through */
    case SYS_recvfrom: case SYS_recvmsg: case SYS_recvmmsg: case SYS_sendto: case SYS_sendmmsg:
    case SYS_shutdown:
        note_use(fd);
        break;
    case SYS_setsockopt:
        if ((int)a[2] == SO_RCVTIMEO || (int)a[2] == SO_SNDTIMEO) /* a shared pair ignores these */
            note_use(fd);
        /* fall through */
    case SYS_bind: case SYS_listen: case SYS_accept: case SYS_accept4: case SYS_connect:
    case SYS_getsockname: case SYS_getpeername: case SYS_getsockopt:
        if ((it = as_tcp(fd)) && (result = tcp_call(call, fd, it)) != PASS)
            return result;
        break;
    default:
        return PASS;
    }
    if (fd == LINK_FD)
        return -EBADF;
    if ((it = shared(fd)))
        return it->type == S_IFSOCK ? shared_socket_call(call, fd, it->id) : -ENOTSOCK;
    if (sends_udp_away(call, fd))
        return -ENETUNREACH; /* quietly, since glibc tries this to sort a name's addresses */
    switch (call->number) {
    case SYS_bind:
        return bind_with_file(call);
    case SYS_connect:
        if ((result = CALL(own_connect, fd, a[1], a[2])) == -EINPROGRESS)
            notice_connection(fd);
        return result;
    case SYS_getsockopt:
        return (int)a[1] == SOL_SOCKET ? socket_option(call) : PASS;
    case SYS_setsockopt: case SYS_getsockname: case SYS_getpeername: case SYS_shutdown:
    case SYS_listen: case SYS_accept: case SYS_accept4:
        return PASS;
    }
    return guarded_call(call, fd);
}
