/* Maps a shared file by copying it, as Gramine does with any file. Enclaves share no memory.
 *
 * A copy made with MAP_SHARED is written back by msync, munmap, exec and exit. The supervisor
 * refuses whatever would let such a copy and the file differ in any other way, unless the copy is
 * one of those that `exchange.c` keeps up to date. */
#include "shim.h"

#define IS_DONE 1 /* as a result: the call has succeeded, and Gramine must not make it */

/* Needs the lock. The supervisor drops what lies beyond the file's end. */
static long write_back(const struct mapping *it) {
    if (it->twin)
        return ASK_LOCKED(PING);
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
        if (it->file == file && it->writable && !it->twin && start < end)
            memcpy(buffer + start - offset, (char *)it->address + start - it->offset, end - start);
    }
}

/* Whether there is a mapping that is exchanged, or else one that a child would lose. */
bool has_mapping(bool exchanged) {
    for (int index = 0; index < state.mapped; index++)
        if (exchanged ? !!state.mappings[index].twin
                      : state.mappings[index].writable && !state.mappings[index].twin)
            return true;
    return false;
}

/* Needs the lock. The others stay in order, which `publish_changes` relies on. */
static void release(struct mapping *it) {
    struct mapping old = *it;
    for (state.mapped--; it < state.mappings + state.mapped; it++)
        it[0] = it[1];
    if (old.id)
        ASK_LOCKED(RELEASE, old.id);
    if (old.twin)
        CALL(munmap, old.twin, old.length);
}

/* At a fork, exec or exit. A child's copy of writable memory would go out of date unnoticed, so a
 * child that touches it dies. The supervisor counts a child among the holders of the others. */
void drop_mappings(bool in_child) {
    for (struct mapping *it = state.mappings; it < state.mappings + state.mapped; it++) {
        if (!in_child)
            it->twin = NULL; /* after an exec, that memory is gone */
        else if (it->twin && it->writable) /* any changes are its parent's to publish */
            memcpy((char *)it->address, it->twin, it->length);
    }
    for (int index = state.mapped - 1; index >= 0; index--) {
        struct mapping *it = state.mappings + index;
        bool is_lost = in_child && it->writable && !it->twin;
        if (is_lost) {
            CALL(mprotect, it->address, it->length, PROT_NONE);
            it->id = 0;
        }
        if (is_lost || !in_child)
            release(it);
    }
}

long allocate(long address, long length, long flags) {
    flags |= MAP_PRIVATE | MAP_ANONYMOUS;
    return CALL(mmap, address, length, PROT_READ | PROT_WRITE, flags, -1);
}

/* Needs the lock. */
static long fill(struct mapping *it, long file) {
    for (long done = 0, result; file && done < it->length; done += MAX_PAYLOAD_BYTES) {
        long part = it->length - done < MAX_PAYLOAD_BYTES ? it->length - done : MAX_PAYLOAD_BYTES;
        char *place = (char *)it->address + done;
        result = ASK_LOCKED(READ, file, it->offset + done, part, .answer = place, .room = part);
        overlay_mappings(it->file, it->offset + done, place, result);
        if (result < part)
            return result;
    }
    return 0;
}

/* `file` is all zeros for anonymous memory. Needs the lock. */
static long map(const long *a, struct description file) {
    long length = (a[1] + PAGE - 1) & -PAGE, access = (int)a[2], flags = (int)a[3], offset = a[5];
    bool is_shared = (flags & MAP_TYPE) != MAP_PRIVATE;
    struct mapping it = {0, file.file, 0, length, offset, is_shared && access & PROT_WRITE, NULL};
    if (offset < 0 || offset % PAGE || length <= 0)
        return -EINVAL;
    if (is_shared && state.mapped == MAX_MAPPINGS)
        return -ENOMEM;
    struct request request = {OP_MAP, file.id, offset, length, .c = it.writable};
    if (is_shared && file.id && (it.id = ask_locked(&request)) < 0)
        return it.id;
    long result = it.address = allocate(a[0], length, flags & ~MAP_TYPE);
    if (request.extra) { /* exchanged, so REFRESH fills it */
        result = result < 0 ? result : allocate(0, length, 0);
        it.twin = result < 0 ? NULL : (char *)result;
    } else if (result >= 0 && (result = fill(&it, file.id)) >= 0) {
        result = CALL(mprotect, it.address, length, access);
    }
    if (result < 0) {
        if (it.id)
            ASK_LOCKED(RELEASE, it.id);
        if (it.address >= 0)
            CALL(munmap, it.address, length);
        return result == -EBADF ? -EACCES : result == -EISDIR ? -ENODEV : result;
    }
    if (is_shared || state.mapped < MAX_MAPPINGS / 2) /* a private one is noted for `madvise` */
        state.mappings[state.mapped++] = it;
    if (it.twin)
        ASK_LOCKED(REFRESH, it.id);
    return it.address;
}

/* What a call does to one copy that lies between `start` and `end`. Needs the lock. */
static long on_copy(struct mapping *it, long number, long start, long end, int option) {
    long result, past = it->address + it->length;
    switch (number) {
    case SYS_madvise: /* Gramine would zero it, as it does all anonymous memory */
        return option != MADV_DONTNEED ? 0 : it->address <= start && end <= past ? IS_DONE : -EINVAL;
    case SYS_mprotect: /* what was then written would never reach the file */
        return option & PROT_WRITE && it->id && !it->writable ? -EBUSY : 0;
    case SYS_msync:
        return write_back(it);
    }
    if (it->id && (it->address < start || past > end))
        return -EINVAL; /* the part that stayed would no longer be written back */
    if ((result = write_back(it)) >= 0)
        release(it);
    return result;
}

static long each_copy(long number, long start, long length, int option) {
    long end = (start + length + PAGE - 1) & -PAGE, result = 0;
    if (!state.mapped)
        return 0;
    lock();
    for (int index = state.mapped - 1; index >= 0 && result >= 0; index--) {
        struct mapping *it = state.mappings + index;
        if (it->address < end && it->address + it->length > start)
            result = on_copy(it, number, start, end, option);
    }
    unlock();
    return result;
}

/* Before memory is unmapped or mapped over, or what took its place would be written to the file. */
long unmap_copies(long start, long length) {
    return each_copy(SYS_munmap, start, length, 0);
}

long mapping_call(const struct frame *call) {
    const long *a = call->argument;
    if (call->number == SYS_mmap) {
        struct description *file = a[3] & MAP_ANONYMOUS ? &(struct description){0} : shared(a[4]);
        bool is_private = (a[3] & MAP_TYPE) == MAP_PRIVATE || !(a[2] & PROT_WRITE);
        if (!file || (!file->id && is_private))
            return PASS;
        lock();
        long address = file->kind == STREAM ? -ENODEV : map(a, *file);
        unlock();
        return address;
    }
    long result = call->number == SYS_munmap ? unmap_copies(a[0], a[1])
                                             : each_copy(call->number, a[0], a[1], (int)a[2]);
    if (result == -EBUSY && call->number == SYS_mprotect)
        return REFUSE(MAPPED_FILE);
    return result < 0 ? result : result == IS_DONE ? 0 : PASS;
}
