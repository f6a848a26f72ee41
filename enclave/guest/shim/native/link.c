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

/* A child says nothing: its parent reports it, unless the run is over and it has merely stayed. */
static _Noreturn void lose_supervisor(void) {
    bool is_child = CALL(getppid, 0) > 1;
    stop(is_child ? "" : "enclave: a process lost its connection to the supervisor. Stopping.\n");
}

static bool is_stale; /* the last reply said that a mapping is out of date */

/* Moves at least `least` bytes and at most `most`, and returns how many. */
static long move(long number, long fd, const void *buffer, long least, long most) {
    long done = 0;
    while (done < least) {
        long moved = gramine(number, fd, (long)buffer + done, most - done, 0, 0, 0);
        if (moved <= 0 && moved != -EINTR)
            lose_supervisor();
        done += moved > 0 ? moved : 0;
    }
    return done;
}

static long exchange(long fd, struct request *it) {
    static char buffer[2 * BLOCK_BYTES + PAGE]; /* so that most messages take one call */
    long head[] = {it->operation, it->id, it->a, it->b, it->c, it->length}, reply[4];
    long room = sizeof buffer - sizeof head, early = it->length < room ? it->length : room;
    memcpy(buffer, head, sizeof head);
    memcpy(buffer + sizeof head, it->data, early);
    move(SYS_write, fd, buffer, sizeof head + early, sizeof head + early);
    move(SYS_write, fd, (char *)it->data + early, it->length - early, it->length - early);

    room = it->elsewhere ? PATH_MAX : it->room < 2 * BLOCK_BYTES ? it->room : 2 * BLOCK_BYTES;
    early = move(SYS_read, fd, buffer, sizeof reply, sizeof reply + room) - sizeof reply;
    memcpy(reply, buffer, sizeof reply);
    char *answer = reply[0] == ELSEWHERE ? it->elsewhere : it->answer;
    long length = reply[3];
    if (length < early || length > (reply[0] == ELSEWHERE ? PATH_MAX : it->room))
        lose_supervisor();
    if (length && !answer)
        lose_supervisor();
    memcpy(answer, buffer + sizeof reply, early);
    move(SYS_read, fd, answer + early, length - early, length - early);
    it->extra = reply[1];
    is_stale = reply[2];
    return reply[0];
}

static long exchange_on_link(struct request *request) {
    return exchange(LINK_FD, request);
}

/* Makes a new connection, and returns its descriptor. The reply's result goes in `greeting->a`.
 * Needs the lock. */
long dial(struct request *greeting) {
    struct sockaddr_un address = {AF_UNIX, ADDRESS};
    long length = offsetof(struct sockaddr_un, sun_path) + sizeof ADDRESS - 1;
    long fd = CALL(socket, AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC), result = fd;
    if (fd >= 0 && (result = CALL(own_connect, fd, &address, length)) == 0)
        result = greeting->a = exchange(fd, greeting);
    if (result < 0 && fd >= 0)
        CALL(close, fd);
    return result == -EACCES ? -EMFILE : result < 0 ? result : fd; /* see `make_socket` */
}

/* The caller holds the lock. */
long ask_locked(struct request *request) {
    if (!state.process) { /* the agent's first process, which was forked before anyone listened */
        struct request join = {.operation = OP_JOIN, .b = CALL(getpid, 0)};
        long fd = dial(&join);
        if (fd < 0 || CALL(dup2, fd, LINK_FD) < 0)
            lose_supervisor();
        CALL(close, fd);
        state.process = join.a;
    }
    forget_opened(NULL);
    publish_changes(exchange_on_link);
    long result = exchange(LINK_FD, request);
    while (is_stale)
        fetch_block(exchange_on_link);
    return result;
}

long ask(struct request *request) {
    lock();
    long result = ask_locked(request);
    unlock();
    return result;
}
