/* Calls that Gramine lacks, made from those that it has, or else refused by name. */
#include "shim.h"

#include <sys/resource.h>
#include <sys/times.h>
#include <time.h>

#define TICKS 100 /* in a second */

static long vector_at(const struct frame *call, long number) {
    const long *a = call->argument;
    const struct iovec *parts = (struct iovec *)a[1];
    bool has_flags = call->number == SYS_preadv2 || call->number == SYS_pwritev2;
    if (has_flags && (int)a[5])
        return -EOPNOTSUPP;
    if (has_flags && a[3] == OWN_OFFSET)
        return SHIMMED_(number == SYS_pread64 ? SYS_readv : SYS_writev, a[0], parts, a[2], 0, 0, 0);
    long done = 0;
    for (int index = 0; index < (int)a[2]; index++) {
        long length = parts[index].iov_len;
        long result = SHIMMED_(number, a[0], parts[index].iov_base, length, a[3] + done, 0, 0);
        if (result < length)
            return result < 0 ? done ?: result : done + result;
        done += result;
    }
    return done;
}

/* Gramine has this one, but would use the stand-ins. */
static long send_file(long to, long from, long *offset, unsigned long count) {
    long start = offset ? *offset : SHIMMED(lseek, from, 0, SEEK_CUR);
    long size = count < MAX_PAYLOAD_BYTES ? count : MAX_PAYLOAD_BYTES;
    if (start < 0 || !size)
        return start == -EBADF ? start : start < 0 ? -EINVAL : 0;
    long buffer = allocate(0, size, 0);
    if (buffer < 0)
        return buffer;
    long result = SHIMMED(pread64, from, buffer, size, start);
    result = result > 0 ? SHIMMED(write, to, buffer, result) : result;
    CALL(munmap, buffer, size);
    if (result > 0 && offset)
        *offset += result;
    else if (result > 0)
        SHIMMED(lseek, from, start + result, SEEK_SET);
    return result;
}

/* As on a file system that has no extended attributes. */
static long attribute_call(const struct frame *call, long exists) {
    long number = call->number;
    bool lists = number == SYS_listxattr || number == SYS_llistxattr || number == SYS_flistxattr;
    return exists < 0 ? exists : lists ? 0 : -ENOTSUP;
}

/* There is one user, and `posix_spawn` may ask to be that. */
static long keep_identity(const struct frame *call) {
    bool is_user = call->number == SYS_setreuid || call->number == SYS_setresuid;
    int count = call->number == SYS_setresuid || call->number == SYS_setresgid ? 3 : 2;
    long own = is_user ? CALL(getuid, 0) : CALL(getgid, 0);
    for (int index = 0; index < count; index++)
        if ((int)call->argument[index] != -1 && (int)call->argument[index] != own)
            return -EPERM;
    return 0;
}

long missing_call(const struct frame *call) {
    const long *a = call->argument;
    struct stat status;
    struct timespec now;
    switch (call->number) {
    case SYS_preadv: case SYS_preadv2:
        return vector_at(call, SYS_pread64);
    case SYS_pwritev: case SYS_pwritev2:
        return vector_at(call, SYS_pwrite64);
    case SYS_sendfile:
        return send_file((int)a[0], (int)a[1], (long *)a[2], a[3]);
    case SYS_memfd_create:
        return SHIMMED(open, SHARED_MEMORY,
                       O_TMPFILE | O_RDWR | (a[1] & MFD_CLOEXEC ? O_CLOEXEC : 0), 0700);
    case SYS_copy_file_range: /* the error after which every caller copies by itself */
        return -EXDEV;
    case SYS_sync: case SYS_syncfs:
        return 0;
    case SYS_setxattr: case SYS_getxattr: case SYS_listxattr: case SYS_removexattr:
        return attribute_call(call, SHIMMED(stat, a[0], &status));
    case SYS_lsetxattr: case SYS_lgetxattr: case SYS_llistxattr: case SYS_lremovexattr:
        return attribute_call(call, SHIMMED(lstat, a[0], &status));
    case SYS_fsetxattr: case SYS_fgetxattr: case SYS_flistxattr: case SYS_fremovexattr:
        return attribute_call(call, SHIMMED(fstat, a[0], &status));
    case SYS_getresuid: case SYS_getresgid:
        for (int index = 0; index < 3; index++)
            *(int *)a[index] = call->number == SYS_getresuid ? CALL(getuid, 0) : CALL(getgid, 0);
        return 0;
    case SYS_setreuid: case SYS_setregid: case SYS_setresuid: case SYS_setresgid:
        return keep_identity(call);
    case SYS_getrusage: /* an enclave cannot know these */
        if ((int)a[0] < RUSAGE_CHILDREN || (int)a[0] > RUSAGE_THREAD)
            return -EINVAL;
        memset((void *)a[1], 0, sizeof(struct rusage));
        return 0;
    case SYS_times:
        memset((void *)a[0], 0, a[0] ? sizeof(struct tms) : 0);
        CALL(clock_gettime, CLOCK_MONOTONIC, &now);
        return now.tv_sec * TICKS + now.tv_nsec / (1000000000 / TICKS);
        REFUSED_CALLS /* a case for each of the `system_calls` in `differences.py` */
    }
    return PASS;
}
