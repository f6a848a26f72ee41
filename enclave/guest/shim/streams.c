/* Calls on a descriptor. For a pipe or a shared file, Gramine's own descriptor only stands in.
 *
 * A pipe's stand-in is a connection that carries no data. It is there for poll: the supervisor
 * sends a reader one byte when the pipe fills, and says when to take that byte back. */
#include "shim.h"

#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#define FULL_PIPE_PAUSE 1000000 /* nanoseconds */

/* Code that evades the shim must fail to write to a stand-in, which several processes may hold. */
static long attach(long id) {
    long fd = dial(&(struct request){.operation = OP_ATTACH, .id = id, .a = state.process});
    if (fd >= 0)
        CALL(shutdown, fd, SHUT_WR);
    return fd;
}

/* Returns the stand-in for an end of a pipe. Needs the lock. */
long open_pipe_end(long id, enum kind kind, long flags) {
    long fd = attach(id);
    if (fd >= 0) {
        CALL(fcntl, fd, F_SETFD, flags & O_CLOEXEC ? FD_CLOEXEC : 0);
        CALL(fcntl, fd, F_SETFL, flags & O_NONBLOCK);
    }
    return adopt(fd, id, kind);
}

long make_pipe(int *ends, long flags) {
    if (flags & ~(O_CLOEXEC | O_NONBLOCK))
        return -EINVAL;
    lock();
    struct request made = {.operation = OP_PIPE};
    long reader = ask_locked(&made), writer = reader;
    if (reader >= 0) {
        reader = open_pipe_end(reader, READER, flags);
        writer = open_pipe_end(made.extra, WRITER, flags);
    }
    long failure = reader < 0 ? reader : writer, other = reader < 0 ? writer : reader;
    if (failure < 0 && other >= 0) {
        forget(other);
        CALL(close, other);
    }
    unlock();
    if (failure < 0)
        return failure;
    ends[0] = reader;
    ends[1] = writer;
    return 0;
}

/* A child must not read its parent's stand-ins, so it gets its own. Needs the lock. */
void reattach_readers(void) {
    for (int place = 1; place <= MAX_DESCRIPTORS; place++) {
        struct description *it = state.descriptions + place;
        if (!it->descriptors || it->kind != READER)
            continue;
        long own = attach(it->id);
        for (long fd = 0; fd < MAX_DESCRIPTORS; fd++) {
            if (state.slot[fd] != place)
                continue;
            CALL(fcntl, own, F_SETFL, CALL(fcntl, fd, F_GETFL) & O_NONBLOCK);
            if (CALL(dup3, own, fd, CALL(fcntl, fd, F_GETFD) ? O_CLOEXEC : 0) < 0)
                stop("enclave: a child process has no descriptor left for its pipes. Stopping.\n");
        }
        CALL(close, own);
    }
}

/* Whether any of `signals` has a handler that ends a blocked call. */
static bool would_interrupt(unsigned long signals) {
    struct {
        unsigned long handler, flags, restorer, mask;
    } action;
    for (int number = 1; signals; number++, signals >>= 1)
        if (signals & 1 && CALL(rt_sigaction, number, 0, &action, sizeof action.mask) == 0)
            if (action.handler > (unsigned long)SIG_IGN && !(action.flags & SA_RESTART))
                return true;
    return false;
}

/* poll calls even a full pipe writable, which promises that one small write will not block.
 * Python's `communicate` would deadlock if it did, so that write may overfill the pipe. */
static bool may_overfill(struct description *it, long length) {
    long polls = __atomic_load_n(&state.polls, __ATOMIC_RELAXED);
    if (it->kind != WRITER || length > PIPE_BUF || it->polls == polls)
        return false;
    it->polls = polls;
    return true;
}

/* `has_waited` says that this call has already found the pipe full or empty. */
static long transfer_once(long fd, bool writes, char *buffer, long length, long offset,
                          bool has_waited) {
    long result = -EBADF;
    lock();
    struct description *it = described(fd);
    if (it && it->kind >= SHARED_FILE && writes) {
        bool extends = it->kind == SHARED_FILE ? CALL(fcntl, fd, F_GETFL) & O_APPEND
                                               : has_waited && may_overfill(it, length);
        result = ASK_LOCKED(WRITE, it->id, offset, extends, .data = buffer, .length = length);
    } else if (it && it->kind >= SHARED_FILE) {
        struct request read = {OP_READ, it->id, offset, length, .answer = buffer, .room = length};
        result = ask_locked(&read);
        if (it->kind == SHARED_FILE)
            overlay_mappings(it->file, read.extra, buffer, result);
        else if (read.extra)
            CALL(read, fd, &read.extra, 1);
    }
    unlock();
    return result;
}

/* Returns the mask that it replaces. */
static unsigned long set_signal_mask(unsigned long mask) {
    unsigned long before;
    CALL(rt_sigprocmask, SIG_SETMASK, &mask, &before, sizeof mask);
    return before;
}

static void raise_here(long number) {
    CALL(tgkill, CALL(getpid, 0), CALL(gettid, 0), number);
}

/* Returns 0 to try again. `mask` is the caller's own. All signals are blocked meanwhile, because a
 * handler that ran between two tries would go unnoticed, and so not end the call. */
static long await_pipe(long fd, bool writes, unsigned long mask) {
    unsigned long admitted = ~mask, pending = 0;
    if (writes) { /* poll cannot show a full pipe, so this also paces a caller that does not block */
        struct timespec pause = {0, FULL_PIPE_PAUSE};
        long number = CALL(rt_sigtimedwait, &admitted, 0, &pause, sizeof admitted);
        if (number > 0)
            raise_here(number);
    }
    if (CALL(fcntl, fd, F_GETFL) & O_NONBLOCK)
        return -EAGAIN;
    CALL(rt_sigpending, &pending, sizeof pending);
    if (would_interrupt(pending & admitted))
        return -EINTR;
    if (writes && !(pending & admitted))
        return 0;
    set_signal_mask(mask);
    long result = writes ? 0 : CALL(poll, &((struct pollfd){fd, POLLIN, 0}), 1, -1);
    set_signal_mask(~0UL);
    /* Which signal came is not known here, so a call goes on only if every handler asks for that. */
    return result == -EINTR && would_interrupt(~0UL) ? -EINTR : 0;
}

/* A read or a write of a shared file or a pipe, which is whole wherever the kernel's would be. */
long transfer(long fd, bool writes, char *buffer, long length, long offset) {
    struct description *it = described(fd);
    bool is_file = it && it->kind == SHARED_FILE, has_waited = false;
    unsigned long mask = is_file ? 0 : set_signal_mask(~0UL);
    long done = 0, result = 0;
    while (done < length && result >= 0) {
        long part = length - done < MAX_PAYLOAD_BYTES ? length - done : MAX_PAYLOAD_BYTES;
        long at = offset < 0 ? offset : offset + done;
        result = transfer_once(fd, writes, buffer + done, part, at, has_waited);
        if (result == -EAGAIN && !is_file) {
            result = await_pipe(fd, writes, mask);
            has_waited = true;
            continue;
        }
        done += result > 0 ? result : 0;
        if (is_file ? result < part : !writes)
            break;
    }
    if (!is_file)
        set_signal_mask(mask);
    if (result == -EPIPE)
        raise_here(SIGPIPE);
    return done ? done : result;
}

static long transfer_vector(const struct frame *call, long fd, enum kind kind) {
    const struct iovec *parts = (struct iovec *)call->argument[1];
    long count = (int)call->argument[2];
    bool writes = call->number == SYS_writev;
    char joined[PIPE_BUF]; /* so much is written at once, whatever other writers do */
    size_t size = 0;
    long index = 0, done = 0, result = 0;
    for (; writes && index < count && parts[index].iov_len <= sizeof joined - size; index++) {
        memcpy(joined + size, parts[index].iov_base, parts[index].iov_len);
        size += parts[index].iov_len;
    }
    if (size && (done = transfer(fd, writes, joined, size, OWN_OFFSET)) < (long)size)
        return done;
    for (; index < count; index++) {
        result = transfer(fd, writes, parts[index].iov_base, parts[index].iov_len, OWN_OFFSET);
        done += result > 0 ? result : 0;
        bool could_block = !writes && done && kind != SHARED_FILE;
        if (result < (long)parts[index].iov_len || could_block)
            break;
    }
    return done ? done : result;
}

__attribute__((noinline))
static long shared_call(const struct frame *call, long fd, struct description it) {
    const long *a = call->argument;
    char name[PATH_MAX];
    long result;
    switch (call->number) {
    case SYS_read:
    case SYS_write:
        return transfer(fd, call->number == SYS_write, (char *)a[1], a[2], OWN_OFFSET);
    case SYS_pread64:
    case SYS_pwrite64:
        if (a[3] < 0 || it.kind != SHARED_FILE)
            return a[3] < 0 ? -EINVAL : -ESPIPE;
        return transfer(fd, call->number == SYS_pwrite64, (char *)a[1], a[2], a[3]);
    case SYS_readv:
    case SYS_writev:
        return transfer_vector(call, fd, it.kind);
    case SYS_lseek:
        return ASK(SEEK, it.id, a[1], (int)a[2]);
    case SYS_fstat:
        return ASK(STATUS, it.id, .answer = (void *)a[1], .room = sizeof(struct stat));
    case SYS_getdents64:
        return ASK(ENTRIES, it.id, (unsigned)a[2], .answer = (void *)a[1], .room = (unsigned)a[2]);
    case SYS_ftruncate:
        return ASK(RESIZE, it.id, a[1]);
    case SYS_fallocate:
        return (int)a[1] ? -EOPNOTSUPP : ASK(RESIZE, it.id, a[2] + a[3], .b = true);
    case SYS_fsync:
    case SYS_fdatasync:
        return ASK(SYNC, it.id);
    case SYS_fchmod:
        return ASK(SET_MODE, it.id, a[1] & 07777);
    case SYS_fchdir:
        result = ASK(NAME, it.id, .answer = name, .room = sizeof name);
        return result < 0 ? result : change_folder(name);
    case SYS_ioctl:
        if ((int)a[1] != FIONREAD)
            return PASS;
        if ((result = ASK(PENDING, it.id)) >= 0)
            *(int *)a[2] = result;
        return result < 0 ? result : 0;
    case SYS_fcntl: /* Gramine's locks go by the stand-in's name, which the supervisor must know */
        if ((int)a[1] == F_GETLK || (int)a[1] == F_SETLK || (int)a[1] == F_SETLKW)
            if ((result = ASK(ALLOW_LOCKS, it.id)) < 0)
                return result;
        return PASS;
    case SYS_getdents:
        return -ENOSYS;
    default:
        return -ENOTSOCK;
    }
}

long descriptor_call(struct frame *call) {
    long fd = (int)call->argument[0], result;
    struct description *it = described(fd);
    bool is_shared = it && it->kind >= SHARED_FILE;
    switch (call->number) {
    case SYS_sendfile: /* callers then read and write */
        return -EINVAL;
    case SYS_read: case SYS_readv: case SYS_recvfrom: case SYS_recvmsg: case SYS_recvmmsg:
    case SYS_write: case SYS_writev: case SYS_sendto: case SYS_sendmsg: case SYS_sendmmsg:
    case SYS_lseek:
        return is_shared ? shared_call(call, fd, *it) : guarded_call(call, fd);
    case SYS_fchdir:
        if (!is_shared) {
            if ((result = pass_on(call)) == 0)
                state.cwd[0] = 0;
            return result;
        }
        /* fall through */
    case SYS_pread64: case SYS_pwrite64: case SYS_fstat: case SYS_getdents: case SYS_getdents64:
    case SYS_ftruncate: case SYS_fallocate: case SYS_fsync: case SYS_fdatasync: case SYS_fchmod:
    case SYS_ioctl: case SYS_fcntl: case SYS_shutdown: case SYS_getsockname: case SYS_getsockopt:
        return fd == LINK_FD ? -EBADF : is_shared ? shared_call(call, fd, *it) : PASS;
    }
    return PASS;
}
