/* Calls on a descriptor. */
#include "shim.h"

#include <sys/ioctl.h>

#define TERMIOS_BYTES 36 /* of the kernel's `struct termios` */
#define CLONE_FILE 0x40049409 /* FICLONE */
#define SETTABLE_FLAGS (O_APPEND | O_NONBLOCK)

/* Programs ask for a file's status and offset right after opening it, so `open` brings both. They
 * hold until the process could have heard of a change: by another call, or from another thread. */
static struct {
    long fd;
    int uses; /* few, so that a loop which waits for a change sees it */
    struct stat status;
} opened;

void note_opened(long fd, const struct stat *status) {
    opened = (typeof(opened)){fd, has_threads ? 0 : 6, *status};
}

/* `call` is NULL for a request to the supervisor. */
void forget_opened(const struct frame *call) {
    if (!opened.uses)
        return;
    switch (call ? call->number : -1) {
    case SYS_fstat: case SYS_newfstatat: case SYS_lseek: case SYS_ioctl: case SYS_fcntl:
        if ((int)call->argument[0] == opened.fd)
            return;
        break;
    case SYS_readlink:
        if (call->argument[0] && after((char *)call->argument[0], REAL_PATH))
            return;
    }
    opened.uses = 0;
}

static bool was_just_opened(long fd) {
    return opened.uses && opened.fd == fd && opened.uses--;
}

/* `fd` is shared. */
long status_of(long fd, struct stat *status) {
    if (!was_just_opened(fd))
        return ASK(STAT, described(fd)->id, .answer = status, .room = sizeof *status);
    *status = opened.status;
    return 0;
}

static long control(const struct description *it, unsigned request, void *argument) {
    long in = 0, out = 0, result;
    switch (request) {
    case FIONREAD:
        if ((result = ASK(PENDING, it->id)) >= 0)
            *(int *)argument = result < INT_MAX ? result : INT_MAX;
        return result < 0 ? result : 0;
    case FIONBIO:
        if (it->kind == SHARED_FILE)
            ASK(FLAGS, it->id, *(int *)argument ? O_NONBLOCK : 0, O_NONBLOCK);
        return PASS;
    case FIOCLEX: case FIONCLEX:
        return PASS;
    case TCGETS: out = TERMIOS_BYTES; break;
    case TCSETS: case TCSETSW: case TCSETSF: in = TERMIOS_BYTES; break;
    case TIOCGWINSZ: out = sizeof(struct winsize); break;
    case TIOCSWINSZ: in = sizeof(struct winsize); break;
    case TIOCGPTN: case TIOCGPGRP: out = sizeof(int); break;
    case TIOCSPGRP: in = sizeof(int); break;
    }
    if (it->type != S_IFCHR)
        return -ENOTTY;
    return ASK(CONTROL, it->id, request, .data = argument, in, .answer = argument, out);
}

static long shared_call(const struct frame *call, long fd, struct description it) {
    const long *a = call->argument;
    long number = call->number;
    bool writes = number == SYS_write || number == SYS_pwrite64 || number == SYS_writev;
    switch (number) {
    case SYS_read: case SYS_write:
        return transfer(fd, writes, (char *)a[1], a[2], OWN_OFFSET, 0);
    case SYS_pread64: case SYS_pwrite64:
        if (a[3] < 0 || it.kind != SHARED_FILE)
            return a[3] < 0 ? -EINVAL : -ESPIPE;
        return transfer(fd, writes, (char *)a[1], a[2], a[3], 0);
    case SYS_readv: case SYS_writev:
        return transfer_vector(fd, writes, (struct iovec *)a[1], (int)a[2], OWN_OFFSET, 0);
    case SYS_lseek:
        if (!a[1] && (int)a[2] == SEEK_CUR && was_just_opened(fd))
            return 0;
        return it.kind == STREAM ? -ESPIPE : ASK(SEEK, it.id, a[1], (int)a[2]);
    case SYS_getdents64:
        return ASK(ENTRIES, it.id, (unsigned)a[2], .answer = (void *)a[1], .room = (unsigned)a[2]);
    case SYS_ftruncate:
        return ASK(RESIZE, it.id, a[1]);
    case SYS_fallocate:
        if (a[2] < 0 || a[3] <= 0)
            return -EINVAL;
        return (int)a[1] ? -EOPNOTSUPP : ASK(RESIZE, it.id, a[2] + a[3], .b = true);
    case SYS_fadvise64:
        return it.kind == STREAM ? -ESPIPE : 0;
    case SYS_fsync: case SYS_fdatasync:
        return ASK(SYNC, it.id);
    case SYS_fchmod:
        return ASK(CHMOD, it.id, a[1] & 07777);
    case SYS_fchown:
        return ASK(CHOWN, it.id, (int)a[1], (int)a[2]);
    case SYS_ioctl:
        return control(&it, a[1], (void *)a[2]);
    case SYS_fcntl:
        if (it.kind == STREAM && (int)a[1] == F_GETFL)
            return (pass_on(call) & ~O_ACCMODE) | it.access;
        if (it.kind == STREAM && ((int)a[1] == F_GETPIPE_SZ || (int)a[1] == F_SETPIPE_SZ))
            return (int)a[1] == F_GETPIPE_SZ || (int)a[2] <= PIPE_BYTES ? PIPE_BYTES : -EPERM;
        if (it.kind == SHARED_FILE && (int)a[1] == F_GETFL)
            return ASK(FLAGS, it.id);
        if (it.kind == SHARED_FILE && (int)a[1] == F_SETFL)
            return ASK(FLAGS, it.id, (int)a[2], SETTABLE_FLAGS) < 0 ? -EBADF : 0;
        return PASS;
    default:
        return -ENOSYS;
    }
}

__attribute__((noinline)) static long enter_open_folder(const struct frame *call, long fd) {
    struct name name = {.start = shared(fd) ? shared(fd)->id : 0, .is_shared = shared(fd)};
    long result = name.is_shared ? 0 : pass_on(call);
    return result < 0 ? result : change_folder(&name);
}

long descriptor_call(struct frame *call) {
    long fd = (int)call->argument[0];
    switch (call->number) {
    case SYS_fchdir:
        return enter_open_folder(call, fd);
    case SYS_ioctl:
        if ((unsigned)call->argument[1] == CLONE_FILE) /* callers then copy by themselves */
            return -EOPNOTSUPP;
        break;
    case SYS_read: case SYS_readv: case SYS_write: case SYS_writev: case SYS_lseek:
        if (call->number != SYS_lseek)
            note_use(fd);
        else if (described(fd) && described(fd)->listed)
            return seek_in_listing(described(fd), call->argument[1], call->argument[2]);
        return shared(fd) ? shared_call(call, fd, *shared(fd)) : guarded_call(call, fd);
    case SYS_pread64: case SYS_pwrite64: case SYS_getdents: case SYS_getdents64:
    case SYS_ftruncate: case SYS_fallocate: case SYS_fadvise64: case SYS_fsync: case SYS_fdatasync:
    case SYS_fchmod: case SYS_fchown: case SYS_fcntl:
        break;
    default:
        return PASS;
    }
    return fd == LINK_FD ? -EBADF : shared(fd) ? shared_call(call, fd, *shared(fd)) : PASS;
}
