/* What the shim's files share. It uses no C library: headers give it constants alone. */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#pragma GCC visibility push(hidden)

#define PASS LONG_MIN /* as a result: Gramine is to make this call unchanged */
#define LINK_FD 251   /* the connection to the supervisor; a shell would take 255 */
#define MAX_MAPPINGS 256
#define PAGE 4096L
#define OWN_OFFSET -1L /* for a read or write that uses the file's own offset */

/* The caller's registers, in the order in which entry.c pushes them. */
struct frame {
    long argument[6], number, callee_saved[6], resume, stack;
};

enum kind {
    LOCAL,   /* Gramine's own, and safe to share */
    GUARDED, /* Gramine's own, with a TLS state or an offset that fork copies */
    SHARED_FILE,
    READER, /* the supervisor keeps this and the two around it */
    WRITER,
};

/* An open file description, which duplicated descriptors share. */
struct description {
    long id;
    long turn; /* GUARDED: how many claims on it this process knows of */
    long file; /* SHARED_FILE: the file's identity */
    long polls; /* WRITER: `state.polls` when a write last overfilled the pipe */
    int descriptors;
    enum kind kind;
    bool must_claim, is_stream, was_in_use;
};

struct mapping {
    long id, file; /* both 0 for anonymous memory */
    long address, length, offset;
    bool writable;
};

/* All that outlives an exec. */
struct state {
    long process; /* the supervisor's number for this process; 0 until it has joined */
    unsigned long signal_mask;
    long polls; /* how many times it has called poll or its like */
    char cwd[PATH_MAX]; /* empty unless it is in a shared folder */
    int mapped;
    struct mapping mappings[MAX_MAPPINGS];
    int slot[MAX_DESCRIPTORS]; /* each descriptor's place in `descriptions`, or 0 */
    struct description descriptions[MAX_DESCRIPTORS + 1];
};

struct request {
    long operation, id, a, b;
    const void *data;
    long length;
    void *answer;
    long room, extra;
};

extern struct state state;
extern bool is_supervisor;

/* entry.c */
long gramine(long number, long a, long b, long c, long d, long e, long f);
#define CALL(name, ...) CALL_(SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define CALL_(n, a, b, c, d, e, f, ...) \
    gramine(n, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
long pass_on(const struct frame *call);
long start_thread(const struct frame *call);
void intercept(bool on);
_Noreturn void stop(const char *reason);

/* text.c */
void *memcpy(void *to, const void *from, size_t length);
void *memset(void *to, int byte, size_t length);
size_t strlen(const char *text);
const char *after(const char *text, const char *prefix);
void numbered(char *out, const char *prefix, unsigned long number);

/* link.c */
void lock(void);
void unlock(void);
long dial(struct request *greeting);
long ask(struct request *request);
long ask_locked(struct request *request);
#define ASK(name, ...) ask(&(struct request){.operation = OP_##name, __VA_ARGS__})
#define ASK_LOCKED(name, ...) ask_locked(&(struct request){.operation = OP_##name, __VA_ARGS__})

/* descriptors.c */
struct description *described(long fd);
struct description *describe(long fd);
long adopt(long fd, long id, enum kind kind);
void forget(long fd);
long duplicate(const struct frame *call);
long close_descriptors(const struct frame *call);
long guarded_call(const struct frame *call, long fd);
void guard_before_fork(void);
void guard_in_child(void);

/* streams.c */
long open_pipe_end(long id, enum kind kind, long flags);
long make_pipe(int *ends, long flags);
void reattach_readers(void);
long transfer(long fd, bool writes, char *buffer, long length, long offset);
long descriptor_call(struct frame *call);

/* paths.c */
bool resolve(long folder, const char *path, char *absolute, bool *is_rewritten);
long open_path(const char *path, long flags, long mode);
long change_folder(const char *path);
long path_call(struct frame *call);
void close_own_folders(void);

/* mappings.c */
long mapping_call(const struct frame *call);
void write_back_mappings(void);
void overlay_mappings(long file, long offset, char *buffer, long length);
void drop_mappings(bool in_child);

/* processes.c */
long clone_call(struct frame *call);
long set_limit(const struct frame *call);
long wait_call(const struct frame *call);
void before_exit(void);
long execute(const char *path, char *const *argv, char *const *envp, int depth);
void take_over_state(void);
