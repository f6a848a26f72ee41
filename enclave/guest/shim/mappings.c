/* Maps a shared file by copying it, as Gramine does with any file. Enclaves share no memory.
 *
 * A copy made with MAP_SHARED is written back by msync, munmap, exec and exit. The supervisor
 * refuses whatever would let such a copy and the file differ in any other way. */
#include "shim.h"

/* Needs the lock. The supervisor drops what lies beyond the file's end. */
static long write_back(const struct mapping *it) {
    for (long done = 0; it->id && it->writable && done < it->length; done += MAX_PAYLOAD_BYTES) {
        long part = it->length - done < MAX_PAYLOAD_BYTES ? it->length - done : MAX_PAYLOAD_BYTES;
        char *data = (char *)it->address + done;
        long result = ASK_LOCKED(WRITE, it->id, it->offset + done, .data = data, .length = part);
        if (result < 0)
            return result;
    }
    return 0;
}

void write_back_mappings(void) {
    lock();
    for (int index = 0; index < state.mapped; index++)
        if (write_back(state.mappings + index) < 0)
            stop("enclave: a mapped file could not be written back. Stopping.\n");
    unlock();
}

/* `buffer` was read from `file` at `offset`, and this process's copies are newer. Needs the lock. */
void overlay_mappings(long file, long offset, char *buffer, long length) {
    for (struct mapping *it = state.mappings; it < state.mappings + state.mapped; it++) {
        long start = offset > it->offset ? offset : it->offset, end = it->offset + it->length;
        end = offset + length < end ? offset + length : end;
        if (it->file == file && it->writable && start < end)
            memcpy(buffer + start - offset, (char *)it->address + start - it->offset, end - start);
    }
}

/* Needs the lock. */
static void release(struct mapping *it) {
    if (it->id)
        ASK_LOCKED(RELEASE, it->id);
    *it = state.mappings[--state.mapped];
}

/* At a fork, exec or exit. A child's copy of writable memory would go out of date unnoticed, so a
 * child that touches it dies. The supervisor counts a child among the holders of the others. */
void drop_mappings(bool in_child) {
    for (int index = state.mapped - 1; index >= 0; index--) {
        struct mapping *it = state.mappings + index;
        if (in_child && it->writable) {
            CALL(mprotect, it->address, it->length, PROT_NONE);
            it->id = 0;
        }
        if (!in_child || it->writable)
            release(it);
    }
}

/* `file` is all zeros for anonymous memory. */
static long map(const long *a, struct description file) {
    long length = (a[1] + PAGE - 1) & -PAGE, access = (int)a[2], flags = (int)a[3], offset = a[5];
    bool is_shared = (flags & MAP_TYPE) != MAP_PRIVATE;
    struct mapping it = {0, file.file, 0, length, offset, is_shared && access & PROT_WRITE};
    if (offset < 0 || offset % PAGE || length <= 0)
        return -EINVAL;
    if (is_shared && file.id && (it.id = ASK(MAP, file.id, offset, it.writable ? length : -length)) < 0)
        return it.id;
    flags = (flags & ~MAP_TYPE) | MAP_PRIVATE | MAP_ANONYMOUS;
    long result = it.address = CALL(mmap, a[0], length, PROT_READ | PROT_WRITE, flags, -1);
    if (result >= 0 && file.id)
        result = transfer((int)a[4], false, (char *)result, length, offset);
    if (result >= 0)
        result = CALL(mprotect, it.address, length, access);
    lock();
    if (is_shared && result >= 0 && state.mapped == MAX_MAPPINGS)
        result = -ENOMEM;
    if (is_shared && result >= 0)
        state.mappings[state.mapped++] = it;
    else if (it.id)
        ASK_LOCKED(RELEASE, it.id);
    unlock();
    if (result < 0 && it.address >= 0)
        CALL(munmap, it.address, length);
    return result == -EBADF ? -EACCES : result < 0 ? result : it.address;
}

long mapping_call(const struct frame *call) {
    const long *a = call->argument;
    if (call->number == SYS_mmap) {
        if (a[3] & MAP_ANONYMOUS) {
            bool is_shared = (a[3] & MAP_TYPE) != MAP_PRIVATE && a[2] & PROT_WRITE;
            return is_shared ? map(a, (struct description){0}) : PASS;
        }
        struct description *file = described(a[4]);
        return file && file->kind == SHARED_FILE ? map(a, *file) : PASS;
    }
    if (!state.mapped)
        return PASS;
    long start = a[0], end = (a[0] + a[1] + PAGE - 1) & -PAGE, result = 0;
    lock();
    for (int index = state.mapped - 1; index >= 0 && result >= 0; index--) {
        struct mapping *it = state.mappings + index;
        if (it->address >= end || it->address + it->length <= start)
            continue;
        result = write_back(it);
        bool is_part = it->address < start || it->address + it->length > end;
        if (call->number == SYS_munmap && is_part && it->id)
            result = -EINVAL; /* the part that stayed would no longer be written back */
        if (call->number == SYS_munmap && result >= 0)
            release(it);
    }
    unlock();
    return result < 0 ? result : PASS;
}
