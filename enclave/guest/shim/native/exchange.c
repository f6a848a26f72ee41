/* Keeps the copies of an exchanged mapping alike. `mappings.py` says which those are, and why.
 *
 * Other threads go on using the memory meanwhile. SQLite writes its index's header, which comes
 * first, after what it describes. So memory is read upwards here, and written downwards. */
#include "shim.h"

static char blocks[2 * BLOCK_BYTES];

static bool differs(const volatile long *memory, const long *twin, long length) {
    for (long index = 0; index < length / (long)sizeof *twin; index++)
        if (memory[index] != twin[index])
            return true;
    return false;
}

/* Sends each block that has changed, as it is and as it was. Needs the lock. */
void publish_changes(long (*send)(struct request *)) {
    for (struct mapping *it = state.mappings; it < state.mappings + state.mapped; it++) {
        for (long start = 0; it->twin && it->writable && start < it->length; start += BLOCK_BYTES) {
            long size = it->length - start < BLOCK_BYTES ? it->length - start : BLOCK_BYTES;
            volatile long *memory = (long *)(it->address + start);
            if (!differs(memory, (long *)(it->twin + start), size))
                continue;
            for (long index = 0; index < size / (long)sizeof *memory; index++)
                memcpy(blocks + index * sizeof *memory, &(long){memory[index]}, sizeof *memory);
            memcpy(blocks + size, it->twin + start, size);
            memcpy(it->twin + start, blocks, size);
            send(&(struct request){OP_PUBLISH, it->id, start, .data = blocks, .length = 2 * size});
        }
    }
}

/* Takes the bytes that other processes have changed in one block. Needs the lock. */
void fetch_block(long (*send)(struct request *)) {
    struct request fetch = {OP_FETCH, .answer = blocks, .room = BLOCK_BYTES};
    long id = send(&fetch), start = fetch.extra;
    for (struct mapping *it = state.mappings; it < state.mappings + state.mapped; it++) {
        if (it->id != id || !it->twin)
            continue;
        volatile char *memory = (char *)it->address + start;
        char *twin = it->twin + start;
        long size = it->length - start < BLOCK_BYTES ? it->length - start : BLOCK_BYTES;
        while (size--)
            if (blocks[size] != twin[size])
                memory[size] = twin[size] = blocks[size];
    }
}
