/* What the shim's files share. It uses no C library: headers give it constants alone. */
#pragma once
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/epoll.h>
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
#define EMPTY_FOLDER "/dev/attestation" /* of Gramine's, in which nothing can be made */
#define OWN_OFFSET -1L /* for a read or write that uses the file's own offset */

/* Gramine refuses `bind` and `connect`, and has them under these numbers. See entry.c. */
#define SYS_own_bind SYS_afs_syscall
#define SYS_own_connect SYS_tuxcall

/* The caller's registers, in the order in which entry.c pushes them. */
struct frame {
    long argument[6], number, callee_saved[6], resume, stack;
};

/* The kernel's `struct sigaction`. Gramine refuses one without this flag, which is SA_RESTORER. */
#define HAS_RESTORER 0x04000000
struct action {
    unsigned long handler, flags, restorer, mask;
};

enum kind {
    LOCAL,       /* Gramine's own, and safe to share */
    GUARDED,     /* Gramine's own, with a TLS state or an offset that fork copies */
    SHARED_FILE, /* the supervisor keeps this and the next */
    STREAM,      /* a pipe, a socket or a terminal */
};

struct tcp {
    long id;        /* the supervisor's number for it once it has an address there, or 0 */
    int family;     /* 0 if it is not known to be TCP */
    int options;    /* a bit for each of the `switches` in tcp.c */
    int timeout[2]; /* of a read and of a write, in milliseconds, or 0 */
};

/* The last `epoll_ctl` of a stream or a TCP socket. It has no events if there was none. */
struct watch {
    int epoll, fd;
    struct epoll_event event;
    bool is_muted; /* Gramine has it without the interest in writing */
};

/* An open file description, which duplicated descriptors share. */
struct description {
    long id;
    long turn;  /* GUARDED: how many claims on it this process knows of */
    long file;  /* SHARED_FILE: its inode */
    long polls; /* STREAM: `state.polls` when a write last overfilled it */
    long lock;  /* of Gramine's own: what the supervisor locks in its place, or 0 */
    long pair;  /* the same for both ends of a socket pair, until either is used; otherwise 0 */
    long listed; /* a measured folder: how many of its entries have been read */
    int descriptors;
    enum kind kind;
    int type, access; /* STREAM: its S_IFMT and O_ACCMODE bits */
    bool must_claim, is_stream, was_in_use, is_edge_triggered, is_full;
    struct tcp tcp;
    struct watch watch;
};

struct mapping {
    long id, file; /* both 0 for anonymous memory */
    long address, length, offset;
    bool writable;
    char *twin; /* if it is exchanged: what it held when it last agreed with the supervisor */
};

/* All that outlives an exec. */
struct state {
    long process; /* the supervisor's number for this process; 0 until it has joined */
    unsigned long signal_mask;
    long polls; /* how many times it has called poll or its like */
    long pairs; /* and how many socket pairs it has made */
    long cwd;   /* the supervisor's number for its working folder, or 0 if that is Gramine's */
    bool has_full; /* whether any description `is_full` */
    int mapped;
    struct mapping mappings[MAX_MAPPINGS];
    int slot[MAX_DESCRIPTORS]; /* each descriptor's place in `descriptions`, or 0 */
    struct description descriptions[MAX_DESCRIPTORS + 1];
};

/* A path. A shared one is as the caller wrote it, and any other is absolute and plain. */
struct name {
    long start; /* the supervisor's number for what a relative or empty `text` begins at */
    bool is_shared;
    bool is_rewritten; /* Gramine must be given `text`, as it cannot follow what the caller wrote */
    char text[PATH_MAX];
};

struct request {
    long operation, id, a, b, c;
    const void *data;
    long length;
    void *answer;
    long room, extra;
    char *elsewhere; /* takes the path of that result */
};

extern struct state state;
#define EACH_DESCRIPTION(it) \
    for (struct description *it = state.descriptions + MAX_DESCRIPTORS; it > state.descriptions; it--) \
        if (it->descriptors)
extern bool is_supervisor, has_threads;

/* entry.c */
long gramine(long number, long a, long b, long c, long d, long e, long f);
#define CALL(name, ...) CALL_(SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define CALL_(n, a, b, c, d, e, f, ...) \
    gramine(n, (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f))
long pass_on(const struct frame *call);
long make_call(struct frame *call); /* as the program would, through the shim */
#define SHIMMED(name, ...) SHIMMED_(SYS_##name, __VA_ARGS__, 0, 0, 0, 0, 0, 0)
#define SHIMMED_(n, a, b, c, d, e, f, ...) make_call(&(struct frame){ \
    {(long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f)}, .number = n})
long start_thread(const struct frame *call);
void *in_gramine(long distance); /* from the entry of its system calls */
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
#define REFUSE(difference) ASK(REFUSE, DIFFERENCE_##difference)

/* waiting.c */
unsigned long set_signal_mask(unsigned long mask);
void raise_here(long number);
long await_signal(long nanoseconds, unsigned long mask);
bool is_blocking(long fd);
long await_readable(long fd, unsigned long mask);
long ask_until_granted(struct request *request);
long poll_call(const struct frame *call);

/* signals.c */
void guard_termination(void);
_Noreturn void die_of(long number);
long take_signal(const unsigned long *signals, siginfo_t *info, const struct timespec *patience);
void announce_signal(long pid);
long signal_call(const struct frame *call);

/* descriptors.c */
struct description *described(long fd);
struct description *shared(long fd);
struct description *describe(long fd);
long adopt(long fd, struct description description);
void forget(long fd);
long duplicate(const struct frame *call);
long close_descriptors(const struct frame *call);
long guarded_call(const struct frame *call, long fd);
void guard_before_fork(void);
void guard_in_child(void);

/* streams.c */
long open_stream(long id, int type, long flags);
long make_pipe(int *ends, long flags);
void replace_stand_in(struct description *it, long new);
long attach(long id);
void reattach_readers(void);
void take_back_signal(long fd, struct description *it);
long transfer(long fd, bool writes, char *buffer, long length, long offset, long flags);
long transfer_vector(long fd, bool writes, const struct iovec *parts, long count, long offset,
                     long flags);

/* files.c */
void note_opened(long fd, const struct stat *status);
void forget_opened(const struct frame *call);
long status_of(long fd, struct stat *status);
long descriptor_call(struct frame *call);

/* sockets.c */
void note_use(long fd);
void take_over(struct description *it, long id, long stand_in);
void share_socket_pairs(void);
long socket_call(struct frame *call);

/* tcp.c */
int gramines_option(long fd, int option);
struct description *as_tcp(long fd);
long tcp_call(const struct frame *call, long fd, struct description *it);

/* udp.c */
bool sends_udp_away(const struct frame *call, long fd);

/* backpressure.c */
int milliseconds(long seconds, long nanoseconds);
void watch_again(const struct description *it, int operation);
long note_watch(const struct frame *call, struct description *it);
bool note_full(long fd);
long wait_with_full(const struct frame *call);

/* libraries.c */
long loaders_call(const struct frame *call);

/* listings.c */
long listing_call(const struct frame *call);

/* measured.c */
bool may_be_measured(const char *path);
void check_result(long number, long folder, const char *path, const long *a, long result);
long list_measured(const struct frame *call);
long seek_in_listing(struct description *it, long offset, int whence);

/* locks.c */
void share_lockables(void);
long lock_call(const struct frame *call);

/* names.c */
extern bool has_been_led_out;
const char *alias_of(const char *path, char *room);
bool is_within(const char *path, const char *folders);
long path_of(long folder, char *out);
bool is_read_only(const char *path);
void resolve(long folder, const char *path, bool follows, struct name *name);
long ask_about(struct name *name, struct request *request);
#define ASK_ABOUT(it, name, ...) \
    ask_about(it, &(struct request){.operation = OP_##name, __VA_ARGS__})
void close_own_folders(void);

/* paths.c */
long change_folder(struct name *name);
long path_call(const struct frame *call);

/* mappings.c */
long allocate(long address, long length, long flags);
long unmap_copies(long start, long length);
long mapping_call(const struct frame *call);
void write_back_mappings(void);
void overlay_mappings(long file, long offset, char *buffer, long length);
void drop_mappings(bool in_child);
bool has_mapping(bool exchanged);

/* reservations.c */
long reservation_call(const struct frame *call);
void hide_reservations(bool hides);

/* exchange.c */
void publish_changes(long (*send)(struct request *));
void fetch_block(long (*send)(struct request *));

/* processes.c */
long clone_call(struct frame *call);
long set_limit(const struct frame *call);
long wait_call(const struct frame *call);
void before_exit(void);

/* programs.c */
long execute(const char *path, char *const *argv, char *const *envp, int depth);
void take_over_state(void);

/* missing.c */
long missing_call(const struct frame *call);
