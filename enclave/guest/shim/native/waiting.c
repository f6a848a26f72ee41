/* Calls that wait. The supervisor never does: it says EAGAIN, and the caller waits here.
 *
 * All signals are blocked between two tries, because a handler that ran then would go unnoticed,
 * and so not end the call. `mask` is always the caller's own. */
#include "shim.h"

#include <poll.h>
#include <sys/select.h>
#include <sys/socket.h>

#define FIRST_PAUSE 100000 /* nanoseconds */
#define LONGEST_PAUSE 10000000

/* Returns the mask that it replaces. */
unsigned long set_signal_mask(unsigned long mask) {
    unsigned long before;
    CALL(rt_sigprocmask, SIG_SETMASK, &mask, &before, sizeof mask);
    return before;
}

void raise_here(long number) {
    CALL(tgkill, CALL(getpid, 0), CALL(gettid, 0), number);
}

/* Whether any of `signals` has a handler that ends a blocked call. */
static bool would_interrupt(unsigned long signals) {
    struct action action;
    for (int number = 1; signals; number++, signals >>= 1)
        if (signals & 1 && CALL(rt_sigaction, number, 0, &action, sizeof action.mask) == 0)
            if (action.handler > (unsigned long)SIG_IGN && !(action.flags & SA_RESTART))
                return true;
    return false;
}

/* Pauses, and lets in the signals that have come. Returns 0 to try again, or -EINTR. */
long await_signal(long nanoseconds, unsigned long mask) {
    unsigned long admitted = ~mask, pending = 0;
    struct timespec pause = {0, nanoseconds};
    long number = nanoseconds ? take_signal(&admitted, NULL, &pause) : 0;
    if (number > 0)
        raise_here(number);
    CALL(rt_sigpending, &pending, sizeof pending);
    if (would_interrupt(pending & admitted))
        return -EINTR;
    if (pending & admitted) {
        set_signal_mask(mask);
        set_signal_mask(~0UL);
    }
    return 0;
}

bool is_blocking(long fd) {
    return !(CALL(fcntl, fd, F_GETFL) & O_NONBLOCK);
}

/* Returns 0 to try again, -EINTR, or -EAGAIN after a socket's time-out. */
long await_readable(long fd, unsigned long mask) {
    struct description *it = described(fd);
    int timeout = it && it->tcp.timeout[0] ? it->tcp.timeout[0] : -1;
    if (await_signal(0, mask) < 0)
        return -EINTR;
    set_signal_mask(mask);
    long result = CALL(poll, &((struct pollfd){fd, POLLIN, 0}), 1, timeout);
    set_signal_mask(~0UL);
    /* Which signal came is not known here, so a call goes on only if every handler asks for that. */
    return result == -EINTR && would_interrupt(~0UL) ? -EINTR : result ? 0 : -EAGAIN;
}

long ask_until_granted(struct request *request) {
    unsigned long mask = set_signal_mask(~0UL);
    long result, pause = FIRST_PAUSE;
    while ((result = ask(request)) == -EAGAIN && (result = await_signal(pause, mask)) == 0)
        pause = 2 * pause < LONGEST_PAUSE ? 2 * pause : LONGEST_PAUSE;
    if (result == -EINTR)
        ASK(PING); /* or the supervisor would think that it still waits */
    set_signal_mask(mask);
    return result;
}

static bool watches_blocking_pipe; /* event loops do not, and are spared a search at each wait */

static bool is_blocking_pipe(long fd, const struct description *it) {
    return it && it->kind == STREAM && !it->tcp.family && it->type != S_IFCHR &&
           it->access != O_WRONLY && is_blocking(fd);
}

/* Another process may have read what this stand-in announced, and a blocking read that trusted it
 * would hang. A look at the pipe takes such a signal back. */
static void drop_stale_signal(long fd, const struct description *it) {
    char byte;
    if (is_blocking_pipe(fd, it) && CALL(poll, &((struct pollfd){fd, POLLIN, 0}), 1, 0) > 0)
        transfer(fd, false, &byte, 1, OWN_OFFSET, MSG_PEEK | MSG_DONTWAIT);
}

/* A file's stand-in is a folder, on which code that evades the shim fails. But so would poll. */
static void note_poll(long fd) {
    struct description *it = described(fd);
    note_use(fd);
    drop_stale_signal(fd, it);
    if (it && it->kind == SHARED_FILE && !it->polls) {
        lock();
        it->polls = 1;
        replace_stand_in(it, CALL(open, "/dev/null", O_RDWR));
        unlock();
    }
}

/* The host can cut a stand-in, and libuv takes a hang-up for the stream's end with no further read.
 * So one that the supervisor did not cause shows only as something to read. */
static int confirmed(int events, struct description *it) {
    bool is_reader = it && it->kind == STREAM && it->access != O_WRONLY;
    return is_reader && ASK(IS_ATTACHED, it->id) > 0 ? POLLIN : events;
}

static struct description *watched(int epoll, const struct epoll_event *event) {
    EACH_DESCRIPTION(it)
        if (it->watch.event.events && it->watch.epoll == epoll &&
            it->watch.event.data.u64 == event->data.u64 && described(it->watch.fd) == it)
            return it;
    return NULL;
}

static long wait_for_events(const struct frame *call) {
    const long *a = call->argument;
    long count = state.has_full ? wait_with_full(call) : pass_on(call);
    int ends = POLLHUP | POLLRDHUP | POLLERR; /* epoll has the same bits */
    if (call->number == SYS_epoll_wait || call->number == SYS_epoll_pwait)
        for (struct epoll_event *each = (void *)a[1]; each - (typeof(each))a[1] < count; each++)
            if (each->events & ends)
                each->events = confirmed(each->events, watched(a[0], each));
    if (count > 0 && (call->number == SYS_poll || call->number == SYS_ppoll))
        for (struct pollfd *each = (void *)a[0]; each - (typeof(each))a[0] < (unsigned)a[1]; each++)
            if (each->revents & ends)
                each->revents = confirmed(each->revents, described(each->fd));
    return count;
}

/* Gramine does the waiting. */
long poll_call(const struct frame *call) {
    const long *a = call->argument;
    switch (call->number) {
    case SYS_epoll_ctl:
        note_use((int)a[2]);
        struct description *it = shared((int)a[2]);
        if (it && a[3] && (int)a[1] != EPOLL_CTL_DEL)
            it->is_edge_triggered = ((struct epoll_event *)a[3])->events & EPOLLET;
        if (it && it->kind == SHARED_FILE)
            return -EPERM;
        watches_blocking_pipe |= is_blocking_pipe((int)a[2], it);
        return it || (it = as_tcp((int)a[2])) ? note_watch(call, it) : PASS;
    case SYS_epoll_wait: case SYS_epoll_pwait:
        if (watches_blocking_pipe) {
            EACH_DESCRIPTION(it)
                if (it->watch.event.events && it->watch.epoll == (int)a[0] &&
                    described(it->watch.fd) == it)
                    drop_stale_signal(it->watch.fd, it);
        }
        break;
    case SYS_poll: case SYS_ppoll:
        for (unsigned index = 0; a[0] && index < (unsigned)a[1] && index < MAX_DESCRIPTORS; index++)
            note_poll(((struct pollfd *)a[0])[index].fd);
        break;
    case SYS_select: case SYS_pselect6:
        for (int fd = 0; fd < (int)a[0] && fd < MAX_DESCRIPTORS; fd++)
            for (int set = 1; set <= 3; set++)
                if (a[set] && ((unsigned long *)a[set])[fd / 64] >> fd % 64 & 1)
                    note_poll(fd);
        break;
    case SYS_nanosleep: case SYS_clock_nanosleep:
        if (has_mapping(true)) /* it may be waiting for a change to one */
            ASK(PING);
        return PASS;
    }
    __atomic_add_fetch(&state.polls, 1, __ATOMIC_RELAXED);
    return wait_for_events(call);
}
