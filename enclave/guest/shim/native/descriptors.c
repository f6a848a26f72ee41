/* Which descriptor is what, and the guard on those that Gramine keeps itself.
 *
 * Fork copies a unix socket's TLS state, and a file's offset. Only the process that goes on from
 * the newest state may use either. So after a fork, each side must claim it before its first use,
 * and the supervisor refuses a claim from a process that missed another's. */
#include "shim.h"

#include <sys/socket.h>

static int calls_under_way[MAX_DESCRIPTORS];

struct description *described(long fd) {
    unsigned number = fd;
    return number < MAX_DESCRIPTORS && state.slot[number] ? state.descriptions + state.slot[number]
                                                          : NULL;
}

/* The same, if the supervisor keeps it. */
struct description *shared(long fd) {
    struct description *it = described(fd);
    return it && it->kind >= SHARED_FILE ? it : NULL;
}

/* `fd` is open, and the caller holds the lock. There is a place for every descriptor. */
struct description *describe(long fd) {
    if (!state.slot[fd]) {
        int place = 1;
        while (state.descriptions[place].descriptors)
            place++;
        state.descriptions[place] = (struct description){.descriptors = 1};
        __atomic_store_n(&state.slot[fd], place, __ATOMIC_SEQ_CST);
    }
    return described(fd);
}

/* Lets the new descriptor `fd` stand for what the supervisor keeps. Needs the lock. */
long adopt(long fd, struct description description) {
    if (fd >= MAX_DESCRIPTORS) {
        CALL(close, fd);
        fd = -EMFILE;
    }
    if (fd < 0) {
        ASK_LOCKED(RELEASE, description.id);
        return fd;
    }
    description.descriptors = 1;
    *describe(fd) = description;
    return fd;
}

/* Needs the lock. */
void forget(long fd) {
    struct description *old = described(fd);
    if (old) {
        state.slot[fd] = 0;
        long kept = old->kind >= SHARED_FILE ? old->id : old->lock;
        if (old->descriptors == 1 && old->kind != STREAM && old->tcp.id)
            ASK_LOCKED(RELEASE, old->tcp.id);
        if (--old->descriptors == 0 && kept)
            ASK_LOCKED(RELEASE, kept);
    }
}

long duplicate(const struct frame *call) {
    long old = (int)call->argument[0];
    bool replaces = call->number == SYS_dup2 || call->number == SYS_dup3;
    if (old == LINK_FD || old >= MAX_DESCRIPTORS || (replaces && (int)call->argument[1] == LINK_FD))
        return -EBADF;
    lock();
    long new = pass_on(call);
    if (new >= MAX_DESCRIPTORS) {
        CALL(close, new);
        new = -EMFILE;
    } else if (new >= 0 && new != old) {
        describe(old)->descriptors++;
        forget(new);
        state.slot[new] = state.slot[old];
    }
    unlock();
    return new;
}

long close_descriptors(const struct frame *call) {
    unsigned first = call->argument[0], last = call->argument[1], flags = call->argument[2];
    if (call->number == SYS_close) {
        if (!described(first))
            return first == LINK_FD ? -EBADF : PASS;
        last = first;
        flags = 0;
    }
    if (first > last || flags & ~CLOSE_RANGE_CLOEXEC)
        return -EINVAL;
    lock();
    for (unsigned fd = first; !flags && fd <= last && fd < MAX_DESCRIPTORS; fd++)
        forget(fd);
    if (first < LINK_FD)
        CALL(close_range, first, last < LINK_FD ? last : LINK_FD - 1, flags);
    if (last > LINK_FD)
        CALL(close_range, first > LINK_FD ? first : LINK_FD + 1, last, flags);
    unlock();
    return 0;
}

static long claim(long fd, const struct frame *call) {
    long result = 0;
    lock();
    struct description *it = described(fd);
    if (it && it->must_claim) {
        if (!it->is_stream && call->number == SYS_lseek && call->argument[2] == SEEK_SET)
            it->kind = LOCAL; /* it does not depend on the offset that it inherited */
        else if ((result = ASK_LOCKED(CLAIM, .id = it->id, .a = it->turn, .b = it->is_stream)) >= 0)
            it->turn = result;
        it->must_claim = result < 0;
    }
    unlock();
    return result;
}

/* Makes a call that reads from, writes to or seeks in `fd`, once this process has claimed it. */
long guarded_call(const struct frame *call, long fd) {
    if (fd == LINK_FD || fd < 0 || fd >= MAX_DESCRIPTORS)
        return -EBADF;
    for (;;) {
        /* A fork marks first and counts second, so it sees this call or this call sees its mark. */
        __atomic_add_fetch(&calls_under_way[fd], 1, __ATOMIC_SEQ_CST);
        struct description *it = described(fd);
        bool may = !it || !__atomic_load_n(&it->must_claim, __ATOMIC_SEQ_CST);
        long result = may ? pass_on(call) : 0;
        __atomic_sub_fetch(&calls_under_way[fd], 1, __ATOMIC_SEQ_CST);
        if (may || (result = claim(fd, call)) < 0)
            return result;
    }
}

static bool is_stream(long fd, const struct stat *status) {
    int domain = 0, length = sizeof domain;
    if (S_ISSOCK(status->st_mode))
        CALL(getsockopt, fd, SOL_SOCKET, SO_DOMAIN, &domain, &length);
    return domain == AF_UNIX || S_ISFIFO(status->st_mode);
}

/* Needs the lock. */
void guard_before_fork(void) {
    struct stat status;
    for (long fd = 0; fd < MAX_DESCRIPTORS; fd++) {
        if (fd == LINK_FD || CALL(fstat, fd, &status) < 0)
            continue;
        struct description *it = describe(fd);
        if (it->kind == LOCAL && (is_stream(fd, &status) || S_ISREG(status.st_mode))) {
            CALL(getrandom, &it->id, sizeof it->id, 0);
            it->turn = 0;
            it->kind = GUARDED;
            it->is_stream = !S_ISREG(status.st_mode);
        }
        it->was_in_use = false;
        __atomic_store_n(&it->must_claim, it->kind == GUARDED, __ATOMIC_SEQ_CST);
    }
    for (long fd = 0; fd < MAX_DESCRIPTORS; fd++)
        if (described(fd) && __atomic_load_n(&calls_under_way[fd], __ATOMIC_SEQ_CST))
            described(fd)->was_in_use = true;
}

/* What another thread was using at the fork is out of date in the child from the start. */
void guard_in_child(void) {
    for (long fd = 0; fd < MAX_DESCRIPTORS; fd++)
        if (described(fd) && described(fd)->was_in_use)
            described(fd)->turn = -1;
    memset(calls_under_way, 0, sizeof calls_under_way);
}
