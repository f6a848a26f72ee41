/* Address space that a program has reserved and never used, as Node does with half a gigabyte.
 *
 * Gramine's fork would send every page of it, and run out of the host's mappings. It sends nothing
 * of a mapped file, so an empty file takes the place of each reservation during a fork. */
#include "shim.h"

#define MAX_RESERVATIONS 64
#define LEAST_RESERVATION (16L << 20)

static struct reservation {
    long start, end;
} reservations[MAX_RESERVATIONS];
static int reserved;

/* Needs the lock. One that is not noted is merely copied. */
static void note_reservation(long start, long end) {
    if (end - start >= LEAST_RESERVATION && reserved < MAX_RESERVATIONS)
        reservations[reserved++] = (struct reservation){start, end};
}

static void forget_range(long start, long end) {
    lock();
    for (int index = reserved - 1; index >= 0; index--) {
        struct reservation old = reservations[index];
        if (old.start >= end || old.end <= start)
            continue;
        reservations[index] = reservations[--reserved];
        note_reservation(old.start, start);
        note_reservation(end, old.end);
    }
    unlock();
}

/* For mmap, munmap and mprotect. Makes the call only if that is a new reservation. */
long reservation_call(const struct frame *call) {
    const long *a = call->argument;
    bool maps = call->number == SYS_mmap;
    long length = (a[1] + PAGE - 1) & -PAGE, flags = maps ? a[3] & (MAP_TYPE | MAP_ANONYMOUS) : 0;
    if (reserved && (!maps || a[3] & MAP_FIXED))
        forget_range(a[0], a[0] + length);
    if (flags != (MAP_PRIVATE | MAP_ANONYMOUS) || (int)a[2] || length < LEAST_RESERVATION)
        return PASS;
    lock();
    long start = pass_on(call);
    if (start >= 0)
        note_reservation(start, start + length);
    unlock();
    return start;
}

/* Needs the lock, from hiding them until showing them again. */
void hide_reservations(bool hides) {
    long fd = hides && reserved ? CALL(open, EMPTY_FILE, O_RDONLY | O_CREAT, 0400) : -1;
    long flags = MAP_PRIVATE | MAP_FIXED | (fd < 0 ? MAP_ANONYMOUS | MAP_NORESERVE : 0);
    for (struct reservation *it = reservations; it < reservations + reserved; it++)
        if (CALL(mmap, it->start, it->end - it->start, PROT_NONE, flags, fd) != it->start)
            stop("enclave: a process lost its reserved memory at a fork. Stopping.\n");
    if (fd >= 0)
        CALL(close, fd);
}
