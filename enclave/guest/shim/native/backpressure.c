/* Waiting until a TCP connection inside the enclave can be written to.
 *
 * Gramine calls every stand-in writable, so a server with one slow reader would spin. While any
 * connection is full, a wait therefore leaves out its interest in writing to that one, and breaks
 * off every few milliseconds to ask the supervisor for news. */
#include "shim.h"

#include <poll.h>
#include <sys/select.h>
#include <time.h>

#define LONGEST_TURN 16 /* milliseconds */
#define WRITABLE (POLLOUT | POLLWRNORM) /* epoll has the same bits */
#define EACH_FULL(it) EACH_DESCRIPTION(it) if (it->is_full)

/* Rounds up. A time beyond 24 days is cut to that. */
int milliseconds(long seconds, long nanoseconds) {
    long most = INT_MAX / 1000, fraction = (nanoseconds + 999999) / 1000000;
    return seconds < most - fraction / 1000 ? seconds * 1000 + fraction : most * 1000;
}

/* Repeats its last `epoll_ctl`, which also has Gramine report an edge anew. Needs the lock. */
void watch_again(const struct description *it, int operation) {
    struct epoll_event event = it->watch.event;
    event.events &= it->watch.is_muted ? ~WRITABLE : ~0;
    if (event.events && (operation == EPOLL_CTL_ADD || !(event.events & EPOLLONESHOT)))
        CALL(epoll_ctl, it->watch.epoll, operation, it->watch.fd, &event);
}

/* Makes the `epoll_ctl` of a stream, or of a socket that may become one. */
long note_watch(const struct frame *call, struct description *it) {
    const long *a = call->argument;
    lock();
    long result = pass_on(call);
    if (result == 0) {
        it->watch = (struct watch){a[0], a[2], {0}, false};
        if ((int)a[1] != EPOLL_CTL_DEL) {
            it->watch.event = *(struct epoll_event *)a[3];
            it->watch.event.events |= EPOLLERR; /* which is implied, and keeps it from being 0 */
        }
    }
    unlock();
    return result;
}

/* After a write that would block. Returns whether that is news about a TCP connection. */
bool note_full(long fd) {
    lock();
    struct description *it = shared(fd);
    bool is_news = it && it->tcp.family && !it->is_full;
    if (is_news) {
        state.has_full = it->is_full = true;
        watch_again(it, EPOLL_CTL_MOD); /* so that a thread which already waits comes by here */
    }
    unlock();
    return is_news;
}

/* Learns which connections are still full, and mutes those in `epoll`. */
static void ask_for_room(long epoll) {
    static long ids[MAX_DESCRIPTORS];
    static bool has_room[MAX_DESCRIPTORS];
    long count = 0;
    lock();
    EACH_FULL(it)
        ids[count++] = it->id;
    ASK_LOCKED(ROOM, .data = ids, count * sizeof *ids, .answer = has_room, count);
    state.has_full = false;
    count = 0;
    EACH_FULL(it) {
        it->is_full = !has_room[count++];
        state.has_full |= it->is_full;
        if (!it->is_full || (it->watch.epoll == epoll && !it->watch.is_muted)) {
            it->watch.is_muted = it->is_full;
            watch_again(it, EPOLL_CTL_MOD);
        }
    }
    unlock();
}

static bool is_full(long fd) {
    struct description *it = described(fd);
    return it && it->is_full;
}

static long poll_once(struct pollfd *given, unsigned count, struct timespec *time, long mask) {
    struct pollfd own[count + 1];
    for (unsigned index = 0; index < count; index++) {
        own[index] = given[index];
        own[index].events &= is_full(own[index].fd) ? ~WRITABLE : ~0;
    }
    long result = CALL(ppoll, own, count, time, mask, sizeof mask);
    for (unsigned index = 0; result >= 0 && index < count; index++)
        given[index].revents = own[index].revents;
    return result;
}

/* Leaves the caller's three sets as they are, unless this is the last turn. */
static long select_once(const long *a, struct timespec *time, long mask, bool is_last) {
    unsigned long own[3][MAX_DESCRIPTORS / 64 + 1] = {0}, size = ((unsigned)a[0] + 63) / 64 * 8;
    for (int set = 0; set < 3; set++)
        memcpy(own[set], (void *)a[set + 1], a[set + 1] ? size : 0);
    for (int fd = 0; fd < (int)a[0]; fd++)
        own[1][fd / 64] &= ~((unsigned long)is_full(fd) << fd % 64);
    long result = CALL(pselect6, a[0], own[0], own[1], own[2], time, ((long[]){mask, sizeof mask}));
    for (int set = 0; set < 3 && (result > 0 || (!result && is_last)); set++)
        memcpy((void *)a[set + 1], own[set], a[set + 1] ? size : 0);
    return result;
}

static long now(void) {
    struct timespec time;
    CALL(clock_gettime, CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Any form of poll, select or epoll_wait. Signals come in only while Gramine waits. */
long wait_with_full(const struct frame *call) {
    const long *a = call->argument, *time = NULL; /* seconds, then a fraction */
    long number = call->number, timeout = -1, mask = 0, count = 0, result;
    bool is_epoll = number == SYS_epoll_wait || number == SYS_epoll_pwait;
    bool is_poll = number == SYS_poll || number == SYS_ppoll;
    switch (number) {
    case SYS_epoll_pwait: mask = a[4]; /* fall through */
    case SYS_epoll_wait: timeout = (int)a[3]; break;
    case SYS_poll: count = (unsigned)a[1], timeout = (int)a[2]; break;
    case SYS_ppoll: count = (unsigned)a[1], time = (long *)a[2], mask = a[3]; break;
    case SYS_pselect6: mask = a[5] ? *(long *)a[5] : 0; /* fall through */
    case SYS_select: count = (unsigned)a[0], time = (long *)a[4];
    }
    if (count > MAX_DESCRIPTORS)
        return pass_on(call);
    if (time)
        timeout = milliseconds(time[0], time[1] * (number == SYS_select ? 1000 : 1));
    unsigned long before = set_signal_mask(~0UL);
    mask = mask ?: (long)&before;
    for (long end = now() + timeout * 1000000, turn = 1;; turn *= turn < LONGEST_TURN ? 2 : 1) {
        if (state.has_full)
            ask_for_room(is_epoll ? (int)a[0] : -1);
        long left = timeout < 0 ? INT_MAX : milliseconds(0, end > now() ? end - now() : 0);
        long wait = state.has_full && turn < left ? turn : left;
        bool is_last = timeout >= 0 && wait >= left;
        struct timespec pause = {wait / 1000, wait % 1000 * 1000000};
        result = is_epoll ? CALL(epoll_pwait, a[0], a[1], a[2], wait, mask, sizeof before)
                 : is_poll ? poll_once((struct pollfd *)a[0], count, &pause, mask)
                           : select_once(a, &pause, mask, is_last);
        if (result || is_last)
            break;
    }
    set_signal_mask(before);
    return result;
}
