/* This process's connection to the supervisor. Every request waits for its reply, so the host
 * cannot drop or cut one unnoticed, and the writes of several processes stay in order. */
#include "shim.h"

#include <linux/futex.h>
#include <sys/socket.h>
#include <sys/un.h>

static int mutex; /* 0 is free, 1 is held, and 2 is held while another thread may wait */

/* Guards `state` and the connection. Signals wait, because a handler may make such a call too. */
void lock(void) {
    unsigned long all = ~0UL, before;
    CALL(rt_sigprocmask, SIG_SETMASK, &all, &before, sizeof all);
    if (!__sync_bool_compare_and_swap(&mutex, 0, 1))
        while (__atomic_exchange_n(&mutex, 2, __ATOMIC_ACQUIRE))
            CALL(futex, &mutex, FUTEX_WAIT_PRIVATE, 2);
    state.signal_mask = before;
}

void unlock(void) {
    unsigned long before = state.signal_mask;
    if (__atomic_exchange_n(&mutex, 0, __ATOMIC_RELEASE) == 2)
        CALL(futex, &mutex, FUTEX_WAKE_PRIVATE, 1);
    CALL(rt_sigprocmask, SIG_SETMASK, &before, 0, sizeof before);
}

static _Noreturn void lose_supervisor(void) {
    stop("enclave: a process lost its connection to the supervisor. Stopping.\n");
}

static void move_whole(long number, long fd, const void *buffer, long length) {
    for (long done = 0; done < length;) {
        long moved = gramine(number, fd, (long)buffer + done, length - done, 0, 0, 0);
        if (moved <= 0 && moved != -EINTR)
            lose_supervisor();
        done += moved > 0 ? moved : 0;
    }
}

static long exchange(long fd, struct request *request) {
    struct {
        long head[5];
        char start[984]; /* so that a short request is one write */
    } sent;
    long length = request->length, reply[3];
    long early = length < (long)sizeof sent.start ? length : (long)sizeof sent.start;
    memcpy(sent.head, (long[]){request->operation, request->id, request->a, request->b, length},
           sizeof sent.head);
    memcpy(sent.start, request->data, early);
    move_whole(SYS_write, fd, &sent, sizeof sent.head + early);
    move_whole(SYS_write, fd, (char *)request->data + early, length - early);
    move_whole(SYS_read, fd, reply, sizeof reply);
    if (reply[2] < 0 || reply[2] > request->room)
        lose_supervisor();
    move_whole(SYS_read, fd, request->answer, reply[2]);
    request->extra = reply[1];
    return reply[0];
}

/* Makes a new connection, and returns its descriptor. The reply's result goes in `greeting->a`. */
long dial(struct request *greeting) {
    struct sockaddr_un address = {AF_UNIX, ADDRESS};
    long length = offsetof(struct sockaddr_un, sun_path) + sizeof ADDRESS - 1;
    long fd = CALL(socket, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC), result = fd;
    if (fd >= 0 && (result = CALL(connect, fd, &address, length)) == 0)
        result = greeting->a = exchange(fd, greeting);
    if (result < 0 && fd >= 0)
        CALL(close, fd);
    return result < 0 ? result : fd;
}

/* The caller holds the lock. */
long ask_locked(struct request *request) {
    if (!state.process) { /* the agent's first process, which was forked before anyone listened */
        struct request join = {.operation = OP_JOIN};
        long fd = dial(&join);
        if (fd < 0 || CALL(dup2, fd, LINK_FD) < 0)
            lose_supervisor();
        CALL(close, fd);
        state.process = join.a;
    }
    return exchange(LINK_FD, request);
}

long ask(struct request *request) {
    lock();
    long result = ask_locked(request);
    unlock();
    return result;
}
