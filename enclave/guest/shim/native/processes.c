/* Fork, wait and exit. Each process gets a connection of its own. */
#include "shim.h"

#include <sched.h>
#include <sys/resource.h>
#include <sys/wait.h>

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

/* Only with EDMM can a child be kept from its copy of shared memory. Without, `mprotect` does
 * nothing under SGX. A child of `vfork` or `posix_spawn` is there only to start a program. */
static bool would_copy_shared_memory(const struct frame *call) {
    bool is_vfork = call->number == SYS_vfork;
    is_vfork |= call->number == SYS_clone && call->argument[0] & CLONE_VFORK;
    return !HAS_EDMM && !is_vfork && has_mapping(false);
}

/* The parent joins on the child's behalf, so that nothing that they share is closed meanwhile. */
static long fork_with_link(const struct frame *call) {
    ASK_LOCKED(PING); /* so that it has joined itself, and has published its changes */
    share_socket_pairs();
    share_lockables();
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
        guard_termination();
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
    if (would_copy_shared_memory(call)) {
        unlock();
        return REFUSE(FORKED_MAPPING);
    }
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
        ASK_LOCKED(LEAVE);
    unlock();
}
