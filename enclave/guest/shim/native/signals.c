/* Tells the signals that the agent's processes send from the one that the host can send.
 *
 * Gramine lets the host send SIGTERM to any process. That is meant for the supervisor. A child that
 * took it would end its output early, and a pipeline ignores the status of all but its last. */
#include "shim.h"

static bool is_guarded;
static struct action wanted; /* what the program has asked for on SIGTERM */

static void require_own_sender(long number, const siginfo_t *info) {
    if (is_guarded && number == SIGTERM && !info->si_pid)
        stop("");
}

static void on_termination(int number, siginfo_t *info, void *context);

static long set_action(struct action action) {
    struct action ours = action;
    if (!action.handler) /* SIG_DFL, which interrupts no call and never returns */
        ours = (struct action){.flags = HAS_RESTORER | SA_RESTART | SA_NODEFER};
    if (action.handler != (unsigned long)SIG_IGN) {
        ours.handler = (unsigned long)on_termination;
        ours.flags = (ours.flags | SA_SIGINFO) & ~(unsigned long)SA_RESETHAND;
    }
    long result = CALL(rt_sigaction, SIGTERM, &ours, 0, sizeof ours.mask);
    if (result == 0)
        wanted = action;
    return result;
}

static void on_termination(int number, siginfo_t *info, void *context) {
    require_own_sender(number, info);
    struct action action = wanted;
    if (!action.handler)
        die_of(SIGTERM);
    if (action.flags & SA_RESETHAND)
        set_action((struct action){0});
    if (action.handler != (unsigned long)SIG_IGN)
        ((typeof(&on_termination))action.handler)(number, info, context);
}

/* After a fork or an exec. The agent's first process needs none: its ending is in the report. */
void guard_termination(void) {
    if (is_guarded || CALL(getppid, 0) <= 1)
        return;
    is_guarded = true;
    CALL(rt_sigaction, SIGTERM, 0, &wanted, sizeof wanted.mask);
    set_action(wanted);
}

/* Whatever the program has done about that signal. */
_Noreturn void die_of(long number) {
    CALL(rt_sigaction, number, &(struct action){.flags = HAS_RESTORER}, 0, sizeof(long));
    raise_here(number);
    set_signal_mask(~(1UL << (number - 1)));
    for (;;)
        CALL(exit_group, 125);
}

/* As `rt_sigtimedwait`. */
long take_signal(const unsigned long *signals, siginfo_t *info, const struct timespec *patience) {
    siginfo_t own;
    long number = CALL(rt_sigtimedwait, signals, info ?: &own, patience, sizeof *signals);
    require_own_sender(number, info ?: &own);
    return number;
}

/* So that the supervisor does not blame the host if that process, or a group, is suddenly gone. */
void announce_signal(long pid) {
    ASK(SIGNALLED, pid, .a = pid == CALL(getpid, 0));
}

long signal_call(const struct frame *call) {
    const long *a = call->argument;
    if (call->number == SYS_rt_sigtimedwait)
        return take_signal((unsigned long *)a[0], (siginfo_t *)a[1], (struct timespec *)a[2]);
    if (call->number != SYS_rt_sigaction) {
        int number = a[call->number == SYS_tgkill ? 2 : 1];
        if (number > 0 && (number <= SIGSYS || call->number == SYS_kill)) /* not glibc's own */
            announce_signal((int)a[0]);
        return PASS;
    }
    if (!is_guarded || (int)a[0] != SIGTERM)
        return PASS;
    lock();
    struct action old = wanted;
    long result = a[1] ? set_action(*(struct action *)a[1]) : 0;
    unlock();
    if (result == 0 && a[2])
        *(struct action *)a[2] = old;
    return result;
}
