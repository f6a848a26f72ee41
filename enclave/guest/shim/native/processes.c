/* Fork and exec. Each process gets a connection of its own, and keeps it across an exec. */
#include "shim.h"

#include <elf.h>
#include <sched.h>
#include <sys/resource.h>
#include <sys/wait.h>

#define MAX_INTERPRETERS 4

static long fork_process(const struct frame *call) {
    const long *a = call->argument;
    /* A child gets the mode that keeps it from the host's terminal only while that is open. */
    long terminal = CALL(open, "/dev/tty", O_PATH);
    if (terminal < 0)
        return -EAGAIN;
    /* Gramine's vfork is a fork, so the child can move to its own stack afterwards. */
    long child = call->number == SYS_clone ? CALL(clone, a[0], 0, a[2], a[3], a[4]) : pass_on(call);
    if (child == 0)
        intercept(true);
    CALL(close, terminal);
    return child;
}

/* The supervisor shares nothing with its one child, which joins when it first needs to. */
static long fork_supervisor(const struct frame *call) {
    long child = fork_process(call);
    if (child == 0) {
        is_supervisor = false;
        long nothing = CALL(open, "/dev/null", O_RDONLY);
        CALL(dup2, nothing, LINK_FD);
        CALL(close, nothing);
    }
    return child;
}

/* The parent joins on the child's behalf, so that nothing that they share is closed meanwhile. */
static long fork_with_link(const struct frame *call) {
    ASK_LOCKED(PING); /* so that it has joined itself, and has published its changes */
    share_socket_pairs();
    struct request join = {.operation = OP_JOIN, .a = state.process};
    long link = dial(&join);
    if (link < 0)
        return -EAGAIN;
    guard_before_fork();
    hide_reservations(true);
    long child = fork_process(call);
    hide_reservations(false);
    if (child == 0) {
        if (CALL(dup2, link, LINK_FD) < 0)
            stop("enclave: a child process has no descriptor for the supervisor. Stopping.\n");
        state.process = join.a;
        has_threads = false;
        guard_in_child();
        drop_mappings(true);
    } else {
        ASK_LOCKED(FORKED, join.a, child);
    }
    forget(link);
    CALL(close, link);
    if (child == 0)
        reattach_readers();
    return child;
}

long clone_call(struct frame *call) {
    bool is_clone = call->number == SYS_clone;
    if (is_clone && call->argument[0] & CLONE_THREAD)
        return start_thread(call);
    lock();
    long child = is_supervisor ? fork_supervisor(call) : fork_with_link(call);
    if (child == 0) {
        close_own_folders();
        if (is_clone && call->argument[1])
            call->stack = call->argument[1];
    }
    unlock();
    return child;
}

/* A limit on descriptors stops short of LINK_FD, which each child needs. getrlimit shows that. */
long set_limit(const struct frame *call) {
    bool has_pid = call->number == SYS_prlimit64;
    const long *a = call->argument + has_pid;
    if (a[0] != RLIMIT_NOFILE || !a[1])
        return PASS;
    struct rlimit limit = *(struct rlimit *)a[1];
    if (limit.rlim_cur > limit.rlim_max)
        return -EINVAL;
    limit.rlim_cur = limit.rlim_cur > LINK_FD ? limit.rlim_cur : LINK_FD + 1;
    limit.rlim_max = limit.rlim_max > LINK_FD ? limit.rlim_max : LINK_FD + 1;
    return CALL(prlimit64, has_pid ? a[-1] : 0, RLIMIT_NOFILE, &limit, has_pid ? a[2] : 0);
}

/* Gramine reports SIGPWR for a child that the host ended. Its pipes then end as if it had finished,
 * and its parent may ignore its status, so the supervisor is told. */
long wait_call(const struct frame *call) {
    const long *a = call->argument;
    siginfo_t own = {0};
    bool is_waitid = call->number == SYS_waitid;
    siginfo_t *info = is_waitid && a[2] ? (siginfo_t *)a[2] : &own;
    int *status = !is_waitid && a[1] ? (int *)a[1] : &own.si_status;
    long result = is_waitid ? CALL(waitid, a[0], a[1], info, a[3], a[4])
                            : CALL(wait4, a[0], status, a[2], a[3]);
    long pid = is_waitid && !result ? info->si_pid : result;
    if (pid <= 0)
        return result;
    int number = !is_waitid ? *status & 0x7f : info->si_code == CLD_EXITED ? 0 : info->si_status;
    ASK(REAPED, pid);
    if (number == SIGPWR)
        REFUSE(LOST_CHILD);
    if (number == SIGSEGV && has_mapping(false))
        REFUSE(INHERITED_MAPPING);
    return result;
}

/* A process must not end well if its connection was cut while it was idle, or if it lost a child. */
void before_exit(void) {
    write_back_mappings();
    while (wait_call(&(struct frame){{-1, 0, WNOHANG}, .number = SYS_wait4}) > 0)
        continue;
    lock();
    drop_mappings(false); /* or the supervisor would take their changes for lost */
    if (state.process)
        ASK_LOCKED(PING);
    unlock();
}

static long read_at(long fd, void *buffer, long length, long offset) {
    return SHIMMED(pread64, fd, buffer, length, offset);
}

/* A static program has no loader, and one in Go makes system calls without the C library. */
static bool would_evade_shim(long fd, const Elf64_Ehdr *file) {
    bool has_loader = false;
    Elf64_Phdr segment;
    char note[16] = {0};
    for (int index = 0; index < file->e_phnum; index++) {
        long offset = file->e_phoff + index * sizeof segment;
        if (read_at(fd, &segment, sizeof segment, offset) != sizeof segment)
            return true;
        has_loader |= segment.p_type == PT_INTERP;
        if (segment.p_type == PT_NOTE && read_at(fd, note, 15, segment.p_offset) != 15)
            return true;
        if (after(note + sizeof(Elf64_Nhdr), "Go"))
            return true;
    }
    return !has_loader;
}

/* Gramine can run only what it can open itself. */
static long copy_program(long fd) {
    char buffer[4 * PATH_MAX];
    CALL(unlink, PROGRAM_COPY);
    long copy = CALL(open, PROGRAM_COPY, O_WRONLY | O_CREAT, 0700), result = copy, offset = 0;
    while (result >= 0 && (result = read_at(fd, buffer, sizeof buffer, offset)) > 0)
        offset += result = CALL(write, copy, buffer, result);
    CALL(close, copy);
    return result;
}

static long replace_program(const char *path, char *const *argv, char *const *given) {
    long count = 0;
    bool has_arenas = false;
    for (; given && given[count]; count++)
        has_arenas |= !!after(given[count], "MALLOC_ARENA_MAX=");
    char *envp[count + 2];
    memcpy(envp, given, count * sizeof *envp);
    /* As in the manifest. Without it, glibc takes 64 MiB of the enclave for each thread. */
    envp[count] = has_arenas ? NULL : "MALLOC_ARENA_MAX=1";
    envp[count + 1] = NULL;
    write_back_mappings();
    lock();
    long fd = CALL(open, STATE_FILE, O_WRONLY | O_CREAT | O_TRUNC, 0600), result = fd;
    if (fd >= 0) {
        result = CALL(write, fd, &state, sizeof state) == sizeof state ? 0 : -ENOMEM;
        CALL(close, fd);
    }
    if (result == 0) {
        intercept(false);
        result = CALL(execve, path, argv, envp);
        intercept(true);
    }
    CALL(unlink, STATE_FILE);
    unlock();
    return result;
}

/* `line` follows a script's "#!": an interpreter, and at most one argument. */
static long interpret(char *line, const char *path, char *const *argv, char *const *envp, int depth) {
    long count = 0, used = 0;
    while (argv && argv[count])
        count++;
    char *words[count + 4], *end = line;
    while (*end && *end != '\n')
        end++;
    while (end > line && (end[-1] == ' ' || end[-1] == '\t'))
        end--;
    for (*end = 0; *line && used < 2;) {
        while (*line == ' ' || *line == '\t')
            *line++ = 0;
        words[used++] = line;
        while (*line && *line != ' ' && *line != '\t')
            line++;
    }
    if (!used || depth == MAX_INTERPRETERS)
        return used ? -ELOOP : -ENOEXEC;
    words[used++] = (char *)path;
    for (long index = 1; index < count; index++)
        words[used++] = argv[index];
    words[used] = NULL;
    return execute(words[0], words, envp, depth + 1);
}

long execute(const char *path, char *const *argv, char *const *envp, int depth) {
    struct name name;
    union {
        char text[257];
        Elf64_Ehdr elf;
    } head = {0};
    resolve(AT_FDCWD, path, true, &name);
    long result = name.is_shared ? ASK_ABOUT(&name, ACCESS, .a = X_OK, .c = true) : PASS;
    const char *local = name.is_shared ? PROGRAM_COPY : name.is_rewritten ? name.text : path;
    result = result == PASS ? CALL(access, local, X_OK) : result;
    long fd = result < 0 ? result : SHIMMED(open, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return fd;
    result = read_at(fd, head.text, sizeof head.text - 1, 0);
    if (result >= 0 && after(head.text, ELFMAG)) {
        if (would_evade_shim(fd, &head.elf))
            result = REFUSE(STATIC_PROGRAM);
        else if (name.is_shared)
            result = copy_program(fd);
    } else if (result >= 0 && !after(head.text, "#!")) {
        result = -ENOEXEC;
    }
    SHIMMED(close, fd);
    if (result < 0)
        return result == -EISDIR || result == -ESPIPE ? -EACCES : result;
    return head.text[0] == '#' ? interpret(head.text + 2, path, argv, envp, depth)
                               : replace_program(local, argv, envp);
}

/* The other half of `replace_program`, in the new program. Signals are still blocked. */
void take_over_state(void) {
    long fd = CALL(open, STATE_FILE, O_RDONLY);
    if (CALL(read, fd, &state, sizeof state) != sizeof state)
        stop("enclave: a program was started by a way that evades the shim. Stopping.\n");
    CALL(close, fd);
    CALL(unlink, STATE_FILE);
    drop_mappings(false); /* first, because a parent goes on as soon as a pipe closes */
    for (fd = 0; fd < MAX_DESCRIPTORS; fd++)
        if (described(fd) && CALL(fcntl, fd, F_GETFD) < 0)
            forget(fd);
    unlock();
}
