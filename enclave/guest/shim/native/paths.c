/* Calls that name a file. Those in a shared folder go to the supervisor. */
#include "shim.h"

#define NANOSECONDS 1000000000L
#define LARGE_FILE 0100000 /* the kernel's O_LARGEFILE, which glibc defines as 0 */

static long less_umask(long mode) {
    lock(); /* or another thread could read the mask that is set for a moment */
    long mask = CALL(umask, 077);
    CALL(umask, mask);
    unlock();
    return mode & ~mask;
}

static long open_by(struct request open, struct name *name, long flags) {
    struct stat status;
    open.answer = &status;
    open.room = sizeof status;
    long id = ask_about(name, &open), fd;
    if (id < 0)
        return id;
    if (open.extra && (fd = ask_until_granted(&(struct request){OP_AWAIT_PEER, .id = id})) < 0) {
        ASK(RELEASE, id);
        return fd;
    }
    lock();
    if (!(flags & O_PATH) && (S_ISFIFO(status.st_mode) || S_ISCHR(status.st_mode))) {
        fd = open_stream(id, status.st_mode & S_IFMT, flags);
    } else {
        fd = CALL(open, EMPTY_FOLDER, O_RDONLY | (flags & O_CLOEXEC));
        fd = adopt(fd, (struct description){id, .file = status.st_ino, .kind = SHARED_FILE});
        note_opened(fd, &status);
    }
    unlock();
    return fd;
}

static long open_shared(struct name *name, long flags, long mode) {
    mode = flags & (O_CREAT | (O_TMPFILE & ~O_DIRECTORY)) ? less_umask(mode & 07777) : 0;
    return open_by((struct request){OP_OPEN, .a = flags, mode}, name, flags);
}

/* Gramine opens only the files on its list, and the host can hide those. The supervisor has all. */
static long open_measured(struct name *name, long flags, long error) {
    bool only_reads = !(flags & ~(O_CLOEXEC | O_NONBLOCK | O_NOCTTY | O_NOFOLLOW | LARGE_FILE));
    if (error == -EMFILE || !only_reads || !is_read_only(name->text) ||
        name->text[strlen(name->text) - 1] == '/')
        return error;
    name->is_shared = true;
    return open_by((struct request){OP_MEASURED, .a = error}, name, flags);
}

/* An empty name that is not shared says that Gramine has already changed its own. */
long change_folder(struct name *name) {
    long id = ASK_ABOUT(name, ENTER);
    if (id < 0 && id != PASS)
        return id;
    lock();
    long old = state.cwd, result = 0;
    if (id != PASS || *name->text)
        result = CALL(chdir, id == PASS ? name->text : EMPTY_FOLDER);
    if (result == 0) {
        state.cwd = id == PASS ? 0 : id;
        if (old)
            ASK_LOCKED(RELEASE, old);
    }
    unlock();
    return result;
}

__attribute__((noinline)) static long working_folder(char *out, unsigned long room) {
    char text[PATH_MAX];
    struct request locate = {OP_LOCATE, state.cwd, sizeof text, .answer = text, sizeof text};
    long length = ask(&locate);
    if (length < 0 || locate.extra || length == PATH_MAX)
        return length < 0 ? length : locate.extra ? -ENOENT : -ENAMETOOLONG;
    if ((unsigned long)length >= room)
        return -ERANGE;
    memcpy(out, text, length);
    out[length] = 0;
    return length + 1;
}

/* Asks about `name` and a second text, with a NUL between them. */
__attribute__((noinline))
static long ask_about_both(const struct name *name, const char *second, struct request request) {
    char both[2 * PATH_MAX];
    size_t length = strlen(name->text) + 1;
    if (!second || strlen(second) >= PATH_MAX)
        return second ? -ENAMETOOLONG : -EFAULT;
    memcpy(both, name->text, length);
    memcpy(both + length, second, strlen(second));
    request.id = name->start;
    request.data = request.elsewhere = both;
    request.length = length + strlen(second);
    long result = ask(&request);
    return result == ELSEWHERE ? -EROFS : result;
}

/* `rename` or `link`. `folders` is 1 if a folder's descriptor precedes each name. */
__attribute__((noinline))
static long two_name_call(const struct frame *call, int folders, struct request request) {
    const long *a = call->argument;
    struct name old, new;
    resolve(folders ? (int)a[0] : AT_FDCWD, (char *)a[folders], request.c, &old);
    resolve(folders ? (int)a[2] : AT_FDCWD, (char *)a[1 + 2 * folders], false, &new);
    if ((!old.is_shared && !*old.text) || (!new.is_shared && !*new.text))
        return CALL(access, a[*old.text ? 1 + 2 * folders : folders], F_OK) ?: -EBADF;
    request.a = new.start;
    if (old.is_shared || new.is_shared)
        return ask_about_both(&old, new.text, request);
    return is_read_only(old.text) || is_read_only(new.text) ? -EROFS : -EPERM;
}

static long nanoseconds(const struct timespec *time) {
    if (!time || time->tv_nsec == UTIME_NOW || time->tv_nsec == UTIME_OMIT)
        return time && time->tv_nsec == UTIME_OMIT ? LONG_MIN : LONG_MAX;
    long most = LONG_MAX / NANOSECONDS - 1, seconds = time->tv_sec;
    seconds = seconds > most ? most : seconds < -most ? -most : seconds;
    return seconds * NANOSECONDS + time->tv_nsec;
}

/* `a` holds the arguments that follow the name. Returns PASS if the name leads elsewhere. */
static long shared_path_call(const struct frame *call, struct name *name, const long *a,
                             bool follows) {
    const struct timespec *times = (struct timespec *)a[0];
    long result;
    switch (call->number) {
    case SYS_open: case SYS_openat:
        return open_shared(name, (int)a[0], a[1]);
    case SYS_creat:
        return open_shared(name, O_WRONLY | O_CREAT | O_TRUNC, a[0]);
    case SYS_stat: case SYS_lstat: case SYS_newfstatat:
        return ASK_ABOUT(name, STAT, .c = follows, .answer = (void *)a[0], sizeof(struct stat));
    case SYS_access: case SYS_faccessat:
        return ASK_ABOUT(name, ACCESS, .a = (int)a[0], .c = follows);
    case SYS_mkdir: case SYS_mkdirat:
        return ASK_ABOUT(name, MKDIR, .a = less_umask(a[0] & 01777));
    case SYS_mknod: case SYS_mknodat:
        return ASK_ABOUT(name, MKNOD, .a = less_umask(a[0] & 0177777), (unsigned)a[1]);
    case SYS_symlink: case SYS_symlinkat:
        return ask_about_both(name, (char *)call->argument[0], (struct request){OP_SYMLINK, 0});
    case SYS_readlink: case SYS_readlinkat:
        if ((int)a[1] <= 0)
            return -EINVAL;
        struct request read = {*name->text ? OP_READLINK : OP_LOCATE, .a = (int)a[1],
                               .answer = (void *)a[0], (int)a[1]};
        return ask_about(name, &read);
    case SYS_rmdir: case SYS_unlink: case SYS_unlinkat:
        if (call->number == SYS_rmdir || (call->number == SYS_unlinkat && a[0] & AT_REMOVEDIR))
            return ASK_ABOUT(name, RMDIR);
        return ASK_ABOUT(name, UNLINK);
    case SYS_chmod: case SYS_fchmodat:
        return ASK_ABOUT(name, CHMOD, .a = a[0] & 07777);
    case SYS_chown: case SYS_lchown: case SYS_fchownat:
        return ASK_ABOUT(name, CHOWN, .a = (int)a[0], (int)a[1], follows);
    case SYS_utimensat:
        return ASK_ABOUT(name, UTIME, .a = nanoseconds(times),
                         nanoseconds(times ? times + 1 : NULL), follows);
    case SYS_truncate:
        return ASK_ABOUT(name, TRUNCATE, .a = a[0]);
    default: /* statfs. Gramine gives the same made-up figures for every folder. */
        result = ASK_ABOUT(name, ACCESS, .c = true);
        return result < 0 ? result : CALL(statfs, "/dev", a[0]);
    }
}

/* Linux's error for a change to a read-only folder, or else PASS. Gramine lets some seem to work. */
static long refuse_change(long number, const char *path, const long *a) {
    bool creates = false;
    switch (number) {
    case SYS_creat: case SYS_rmdir: case SYS_unlink: case SYS_unlinkat:
        return is_read_only(path) ? -EROFS : PASS;
    case SYS_mknod: case SYS_mknodat: /* all who opened Gramine's FIFO would share one TLS state */
    case SYS_mkdir: case SYS_mkdirat: case SYS_symlink: case SYS_symlinkat:
        return !*path ? -ENOENT : CALL(access, path, F_OK) ? -EROFS : -EEXIST;
    case SYS_open: case SYS_openat:
        creates = a[0] & O_CREAT;
        if (a[0] & (O_ACCMODE | O_TRUNC))
            break;
        return creates && is_read_only(path) && CALL(access, path, F_OK) ? -EROFS : PASS;
    case SYS_access: case SYS_faccessat:
        if (!(a[0] & W_OK))
            return PASS;
        break;
    case SYS_utimensat: case SYS_lchown: /* which Gramine lacks */
        return CALL(access, path, F_OK) ?: is_read_only(path) ? -EROFS : 0;
    case SYS_chmod: case SYS_fchmodat: case SYS_truncate: case SYS_chown: case SYS_fchownat:
        break;
    default:
        return PASS;
    }
    return !is_read_only(path) ? PASS : creates ? -EROFS : CALL(access, path, F_OK) ?: -EROFS;
}

/* Gramine gives the host's files a time of 0, which formats such as zip cannot hold. */
static long with_times(long result, struct stat *status) {
    if (result == 0 && !status->st_mtime)
        status->st_atime = status->st_mtime = status->st_ctime = FIXED_TIME;
    return result;
}

static long status_by_descriptor(long fd, struct stat *status) {
    if (fd == LINK_FD)
        return -EBADF;
    return shared(fd) ? status_of(fd, status) : with_times(CALL(fstat, fd, status), status);
}

/* For `view.py`, which must know if a link leads to a measured file. It asks after each call. */
static long real_path(const char *path, struct name *name, char *out, long room) {
    resolve(AT_FDCWD, has_been_led_out ? path : "", true, name);
    bool leads_out = name->is_shared && ASK_ABOUT(name, ACCESS, .c = true) == PASS;
    long length = leads_out ? strlen(name->text) : 0;
    memcpy(out, name->text, length < room ? length : room);
    return length < room ? length : room;
}

/* The name is argument `place`. `is_at` says that a folder's descriptor precedes it. */
__attribute__((noinline))
static long named_call(const struct frame *call, int place, bool is_at, long flags) {
    const long *rest = call->argument + place + 1;
    const char *path = (char *)call->argument[place];
    long number = call->number, folder = is_at ? (int)call->argument[place - 1] : AT_FDCWD;
    bool follows = !(flags & AT_SYMLINK_NOFOLLOW);
    bool is_stat = number == SYS_stat || number == SYS_lstat || number == SYS_newfstatat;
    struct name name;
    if (number == SYS_readlink && path && after(path, REAL_PATH))
        return real_path(after(path, REAL_PATH), &name, (char *)rest[0], (int)rest[1]);
    if (path ? !*path && flags & AT_EMPTY_PATH : number == SYS_utimensat) {
        if (is_stat && folder != AT_FDCWD)
            return status_by_descriptor(folder, (struct stat *)rest[0]);
        resolve(folder, ".", true, &name);
        *name.text = name.is_shared ? 0 : *name.text;
    } else {
        resolve(folder, path, follows, &name);
    }
    long result;
    if (number == SYS_chdir) {
        result = name.is_shared || *name.text ? change_folder(&name) : PASS;
        if (name.is_shared)
            return result;
        name.is_rewritten = true; /* as that is what Gramine was given */
    } else {
        result = name.is_shared ? shared_path_call(call, &name, rest, follows) : PASS;
        if (result != PASS || (result = refuse_change(number, name.text, rest)) != PASS)
            return result;
        struct frame rewritten = *call;
        if (name.is_rewritten)
            rewritten.argument[place] = (long)name.text;
        result = pass_on(&rewritten);
    }
    if (result < 0 && (number == SYS_open || number == SYS_openat))
        result = open_measured(&name, (int)rest[0], result);
    if (may_be_measured(name.text))
        check_result(number, folder, name.is_rewritten ? name.text : path, rest, result);
    return is_stat ? with_times(result, (struct stat *)rest[0]) : result;
}

long path_call(const struct frame *call) {
    const long *a = call->argument;
    switch (call->number) {
    case SYS_getcwd:
        return state.cwd ? working_folder((char *)a[0], a[1]) : PASS;
    case SYS_fstat:
        return status_by_descriptor((int)a[0], (struct stat *)a[1]);
    case SYS_rename: case SYS_renameat:
        return two_name_call(call, call->number == SYS_renameat, (struct request){OP_RENAME, 0});
    case SYS_renameat2:
        return two_name_call(call, 1, (struct request){OP_RENAME, .b = (int)a[4]});
    case SYS_link:
        return two_name_call(call, 0, (struct request){OP_LINK, 0});
    case SYS_linkat:
        return two_name_call(call, 1, (struct request){OP_LINK, .c = a[4] & AT_SYMLINK_FOLLOW});
    case SYS_open: case SYS_creat: case SYS_stat: case SYS_access: case SYS_chmod: case SYS_chown:
    case SYS_truncate: case SYS_chdir: case SYS_readlink: case SYS_statfs:
        return named_call(call, 0, false, 0);
    case SYS_lstat: case SYS_lchown: case SYS_mkdir: case SYS_mknod: case SYS_rmdir:
    case SYS_unlink:
        return named_call(call, 0, false, AT_SYMLINK_NOFOLLOW);
    case SYS_openat: case SYS_faccessat: case SYS_fchmodat: case SYS_readlinkat:
        return named_call(call, 1, true, 0);
    case SYS_mkdirat: case SYS_mknodat: case SYS_unlinkat:
        return named_call(call, 1, true, AT_SYMLINK_NOFOLLOW);
    case SYS_newfstatat: case SYS_utimensat:
        return named_call(call, 1, true, (int)a[3]);
    case SYS_fchownat:
        return named_call(call, 1, true, (int)a[4]);
    case SYS_symlink: case SYS_symlinkat:
        return named_call(call, 1 + (call->number == SYS_symlinkat), call->number == SYS_symlinkat,
                          AT_SYMLINK_NOFOLLOW);
    }
    return PASS;
}
