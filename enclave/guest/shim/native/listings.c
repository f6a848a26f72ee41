/* Listings of the host's folders.
 *
 * Gramine hands on whatever names the host gives, even "../run/secrets/key". A program that joins
 * such a name to its folder would read a secret, or write to a sealed folder, for the host. */
#include "shim.h"

#include <dirent.h>

static bool is_file_name(const char *name) {
    size_t length = 0;
    while (name[length] && name[length] != '/')
        length++;
    return length && length <= NAME_MAX && !name[length];
}

/* `getdents64`, or `getdents`, whose entries have no type before the name. */
long listing_call(const struct frame *call) {
    const char *entries = (char *)call->argument[1];
    long size = is_supervisor ? PASS : list_measured(call);
    if (size != PASS)
        return size;
    size = pass_on(call);
    long to_name = offsetof(struct dirent64, d_name);
    to_name -= call->number == SYS_getdents;
    for (long at = 0; at < size; at += ((struct dirent64 *)(entries + at))->d_reclen)
        if (!is_file_name(entries + at + to_name))
            stop("enclave: the host listed a name that no file can have. Stopping.\n");
    return size;
}
