/* Reading and writing what the supervisor keeps. Gramine's own descriptor only stands in for it.
 *
 * A stream's stand-in is a connection that carries no data. It is there for poll: the supervisor
 * sends a reader one byte when the stream fills, and says when to take that byte back. */
#include "shim.h"

#include <sys/socket.h>

#define FULL_PIPE_PAUSE 1000000 /* nanoseconds: the unit of `tcp.timeout` */

/* Code that evades the shim must fail to write to a stand-in, which several processes may hold. */
long attach(long id) {
    long fd = dial(&(struct request){.operation = OP_ATTACH, .id = id, .a = state.process});
    if (fd >= 0)
        CALL(shutdown, fd, SHUT_WR);
    return fd;
}

/* Returns the stand-in for a stream. Needs the lock. */
long open_stream(long id, int type, long flags) {
    long fd = attach(id);
    if (fd >= 0) {
        CALL(fcntl, fd, F_SETFD, flags & O_CLOEXEC ? FD_CLOEXEC : 0);
        CALL(fcntl, fd, F_SETFL, flags & O_NONBLOCK);
    }
    struct description it = {id, .kind = STREAM, .type = type, .access = flags & O_ACCMODE};
    return adopt(fd, it);
}

long make_pipe(int *ends, long flags) {
    if (flags & ~(O_CLOEXEC | O_NONBLOCK))
        return -EINVAL;
    lock();
    struct request made = {.operation = OP_PIPE};
    long reader = ask_locked(&made), writer = reader;
    if (reader >= 0) {
        reader = open_stream(reader, S_IFIFO, flags | O_RDONLY);
        writer = open_stream(made.extra, S_IFIFO, flags | O_WRONLY);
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

/* Puts `new` behind each descriptor of `it`, and closes `new`. Needs the lock. */
void replace_stand_in(struct description *it, long new) {
    for (long fd = 0; fd < MAX_DESCRIPTORS; fd++) {
        if (described(fd) != it)
            continue;
        CALL(fcntl, new, F_SETFL, CALL(fcntl, fd, F_GETFL) & O_NONBLOCK);
        if (CALL(dup3, new, fd, CALL(fcntl, fd, F_GETFD) ? O_CLOEXEC : 0) < 0)
            stop("enclave: a process has no descriptor left for its pipes. Stopping.\n");
    }
    CALL(close, new);
}

/* A child must not read its parent's stand-ins, so it gets its own. Needs the lock. */
void reattach_readers(void) {
    for (int place = 1; place <= MAX_DESCRIPTORS; place++) {
        struct description *it = state.descriptions + place;
        if (it->descriptors && it->kind == STREAM && it->access != O_WRONLY)
            replace_stand_in(it, attach(it->id));
    }
}

/* poll calls even a full pipe writable, which promises that one small write will not block.
 * Python's `communicate` would deadlock if it did, so that write may overfill the pipe. So may any
 * write of a caller that waits for an edge, which would never come. */
static bool may_overfill(struct description *it, long length) {
    long polls = __atomic_load_n(&state.polls, __ATOMIC_RELAXED);
    if (length > PIPE_BUF || it->polls == polls)
        return it->is_edge_triggered;
    it->polls = polls;
    return true;
}

/* Gramine reports the next edge only after a read that came short. Needs the lock. */
void take_back_signal(long fd, struct description *it) {
    char bytes[2];
    CALL(read, fd, bytes, 1);
    if (it->is_edge_triggered && CALL(recvfrom, fd, bytes, sizeof bytes, MSG_DONTWAIT) > 0)
        ASK_LOCKED(REFRESH, it->id);
}

/* `has_waited` says that this call has already found the stream full or empty. */
static long transfer_once(long fd, bool writes, char *buffer, long length, long offset, long flags,
                          bool has_waited) {
    long result = -EBADF;
    lock();
    struct description *it = shared(fd);
    if (it && writes) {
        bool is_eager = it->is_edge_triggered && !it->tcp.family; /* see backpressure.c */
        bool overfills = (has_waited || is_eager) && may_overfill(it, length);
        result = ASK_LOCKED(WRITE, it->id, offset, overfills, .data = buffer, .length = length);
    } else if (it) {
        struct request read = {OP_READ, it->id, offset, length, flags & MSG_PEEK,
                               .answer = buffer, .room = length};
        result = ask_locked(&read);
        if (it->kind == SHARED_FILE)
            overlay_mappings(it->file, read.extra, buffer, result);
        else if (read.extra)
            take_back_signal(fd, it);
        else if (it->is_edge_triggered && result > 0 && result < length)
            watch_again(it, EPOLL_CTL_MOD); /* the stream's end came with the same edge */
    }
    unlock();
    return result;
}

/* A read or a write, which is whole wherever the kernel's would be. `flags` are a socket's. */
long transfer(long fd, bool writes, char *buffer, long length, long offset, long flags) {
    struct description *it = described(fd);
    bool is_file = it && it->kind == SHARED_FILE, has_waited = false;
    unsigned long mask = is_file ? 0 : set_signal_mask(~0UL);
    long done = 0, result = 0, pauses = 0;
    while (done < length && result >= 0) {
        long part = length - done < MAX_PAYLOAD_BYTES ? length - done : MAX_PAYLOAD_BYTES;
        long at = offset < 0 ? offset : offset + done;
        result = transfer_once(fd, writes, buffer + done, part, at, flags, has_waited);
        if (result == -EAGAIN && !is_file) {
            bool blocks = !(flags & MSG_DONTWAIT) && is_blocking(fd);
            bool is_late = it && it->tcp.timeout[1] && pauses++ == it->tcp.timeout[1];
            if (writes && (blocks ? is_late : note_full(fd)))
                break;
            /* poll cannot show a full pipe, so this also paces a writer that does not block. */
            result = writes ? await_signal(FULL_PIPE_PAUSE, mask)
                     : blocks ? await_readable(fd, mask) : 0;
            result = blocks ? result : -EAGAIN;
            has_waited = true;
            continue;
        }
        done += result > 0 ? result : 0;
        bool wants_all = result > 0 && (flags & (MSG_WAITALL | MSG_PEEK)) == MSG_WAITALL;
        if (is_file ? result < part : !writes && !wants_all)
            break;
    }
    if (!is_file)
        set_signal_mask(mask);
    if (result == -EPIPE && !(flags & MSG_NOSIGNAL)) {
        announce_signal(CALL(getpid, 0));
        raise_here(SIGPIPE);
    }
    return done ? done : result;
}

/* Writes the first parts, which hold `size` bytes, in one request: no other writer comes between. */
static long write_joined(long fd, const struct iovec *parts, long size, long offset, long flags) {
    char small[PIPE_BUF];
    long joined = size <= PIPE_BUF ? (long)small : allocate(0, size, 0);
    if (joined < 0)
        return joined;
    for (long done = 0; done < size; done += parts++->iov_len)
        memcpy((char *)joined + done, parts->iov_base, parts->iov_len);
    long result = transfer(fd, true, (char *)joined, size, offset, flags);
    if (size > PIPE_BUF)
        CALL(munmap, joined, size);
    return result;
}

long transfer_vector(long fd, bool writes, const struct iovec *parts, long count, long offset,
                     long flags) {
    size_t size = 0;
    long index = 0, done = 0, result = 0;
    if (count < 0 || count > IOV_MAX)
        return -EINVAL;
    for (; writes && index < count && parts[index].iov_len <= MAX_PAYLOAD_BYTES - size; index++)
        size += parts[index].iov_len;
    if (size && (done = write_joined(fd, parts, size, offset, flags)) < (long)size)
        return done;
    for (; index < count; index++) {
        long length = parts[index].iov_len, at = offset < 0 ? offset : offset + done;
        long now = !writes && done ? flags | MSG_DONTWAIT : flags;
        result = transfer(fd, writes, parts[index].iov_base, length, at, now);
        done += result > 0 ? result : 0;
        if (result < length || flags & MSG_PEEK)
            break;
    }
    return done ? done : result;
}
