/* `flock`, and the locks of `fcntl`. The supervisor keeps them all, on any file. */
#include "shim.h"

#include <sys/file.h>

/* The supervisor's number for what is locked when `fd` is. Needs the lock. */
__attribute__((noinline)) static long lockable(long fd) {
    char link[40], name[PATH_MAX];
    long flags = CALL(fcntl, fd, F_GETFL);
    if (flags < 0 || fd == LINK_FD || fd >= MAX_DESCRIPTORS)
        return -EBADF;
    numbered(link, "/proc/self/fd/", fd);
    struct description *it = describe(fd);
    long id = it->kind >= SHARED_FILE ? it->id : it->lock;
    if (!id && (id = CALL(readlink, link, name, sizeof name)) >= 0)
        id = ASK_LOCKED(LOCKABLE, .a = flags & O_ACCMODE, .data = name, .length = id);
    if (id > 0 && it->kind < SHARED_FILE)
        it->lock = id;
    return id;
}

/* Before a fork, because a lock that the child takes on its copy is the parent's too, as when a
 * script runs `flock 9`. Needs the lock. */
void share_lockables(void) {
    struct stat status;
    for (long fd = 0; fd < MAX_DESCRIPTORS; fd++)
        if (CALL(fstat, fd, &status) == 0 && (S_ISREG(status.st_mode) || S_ISDIR(status.st_mode)))
            lockable(fd);
}

long lock_call(const struct frame *call) {
    const long *a = call->argument;
    long command = (int)a[1];
    struct request request = {OP_FLOCK, .a = command & ~LOCK_NB};
    bool waits = !(command & LOCK_NB);
    if (call->number == SYS_fcntl) {
        waits = command == F_SETLKW || command == F_OFD_SETLKW;
        bool asks = command == F_GETLK || command == F_OFD_GETLK;
        if (!waits && !asks && command != F_SETLK && command != F_OFD_SETLK)
            return PASS;
        struct flock *range = (struct flock *)a[2];
        if (a[2] < PAGE)
            return -EFAULT;
        request = (struct request){OP_LOCK, .a = command, .data = range, sizeof *range,
                                   .answer = range, sizeof *range};
    } else if (call->number != SYS_flock) {
        return PASS;
    }
    lock();
    request.id = lockable((int)a[0]);
    unlock();
    if (request.id < 0)
        return request.id;
    return waits ? ask_until_granted(&request) : ask(&request);
}
