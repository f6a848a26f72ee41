/* Calls that name a file. Those in a shared folder go to the supervisor.
 *
 * Gramine has no links, so a path can be resolved as text. */
#include "shim.h"

static const char memory_folders[] = MEMORY_FOLDERS, host_folders[] = HOST_FOLDERS;

/* `folders` holds one name after another, and ends with an empty one. */
static bool is_within(const char *path, const char *folders) {
    for (const char *rest; *folders; folders += strlen(folders) + 1)
        if ((rest = after(path, folders)) && (!*rest || *rest == '/'))
            return true;
    return false;
}

static bool is_shared(const char *path) {
    return is_within(path, memory_folders) || is_within(path, host_folders);
}

/* `path` is absolute and not shared. These three are Gramine's own, and never reach the host. */
static bool is_read_only(const char *path) {
    return *path && !is_within(path, "/dev\0/proc\0/gramine/memory\0");
}

/* Gramine gives this process empty ones of its own. Code that evades the shim must not use them. */
void close_own_folders(void) {
    for (const char *folder = memory_folders; *folder; folder += strlen(folder) + 1)
        CALL(chmod, folder, 0);
}

static long name_of(long fd, char *name) {
    struct description *it = described(fd);
    if (it && it->kind >= SHARED_FILE)
        return ASK(NAME, it->id, .answer = name, .room = PATH_MAX);
    if (fd == AT_FDCWD) {
        lock();
        long length = strlen(state.cwd) + 1;
        memcpy(name, state.cwd, length);
        unlock();
        return length > 1 ? length : CALL(getcwd, name, PATH_MAX);
    }
    char link[40];
    numbered(link, "/proc/self/fd/", fd);
    long length = CALL(readlink, link, name, PATH_MAX - 1);
    name[length < 0 ? 0 : length] = 0;
    return length;
}

/* Writes the absolute form of `path` to `out`, and returns whether that is in a shared folder.
 * If it is not, but the way to it led through one, Gramine must be given that form. */
bool resolve(long folder, const char *path, char *out, bool *is_rewritten) {
    *is_rewritten = false;
    out[0] = 0;
    if (!path || !*path || (*path != '/' && name_of(folder, out) < 0))
        return false;
    size_t length = out[0] && out[1] ? strlen(out) : 0;
    bool wants_folder = false;
    *is_rewritten = is_shared(out);
    for (size_t size; *path; path += size + (path[size] == '/')) {
        for (size = 0; path[size] && path[size] != '/';)
            size++;
        bool is_dots = size <= 2 && path[0] == '.' && path[size - 1] == '.';
        wants_folder = is_dots || path[size];
        if (is_dots && size == 2) {
            *is_rewritten |= is_shared(out);
            while (length && out[--length] != '/')
                continue;
        } else if (size && !is_dots) {
            if (length + size + 3 > PATH_MAX)
                return *is_rewritten = false;
            out[length++] = '/';
            memcpy(out + length, path, size);
            length += size;
        }
        out[length] = 0;
    }
    if (wants_folder || !length)
        memcpy(out + length, "/", 2);
    return is_shared(out);
}

/* The pipe or shared file that a name such as /dev/stdout stands for, or -1. */
static long descriptor_named(const char *path) {
    const char *digits = after(path, "/dev/fd/") ?: after(path, "/proc/self/fd/"), *rest;
    long fd = digits && *digits ? 0 : -1;
    for (; fd >= 0 && *digits; digits++)
        fd = *digits >= '0' && *digits <= '9' && fd < MAX_DESCRIPTORS ? fd * 10 + *digits - '0' : -1;
    static const char streams[][12] = {"/dev/stdin", "/dev/stdout", "/dev/stderr"};
    for (int number = 0; number < 3; number++)
        if ((rest = after(path, streams[number])) && !*rest)
            fd = number;
    return described(fd) && described(fd)->kind >= SHARED_FILE ? fd : -1;
}

static long less_umask(long mode) {
    long mask = CALL(umask, 077);
    CALL(umask, mask);
    return mode & 07777 & ~mask;
}

#define ASK_PATH(name, path, ...) ASK(name, .data = path, .length = strlen(path), __VA_ARGS__)

static long open_shared(const char *path, long flags, long mode) {
    lock();
    struct request open = {OP_OPEN, 0, flags, less_umask(mode), path, .length = strlen(path)};
    long id = ask_locked(&open), fd = id;
    if (id >= 0 && !open.extra) { /* the console, which is no file */
        fd = open_pipe_end(id, WRITER, flags);
    } else if (id >= 0) {
        char stand_in[sizeof STAND_IN + 21];
        numbered(stand_in, STAND_IN, open.extra);
        flags &= O_ACCMODE | O_APPEND | O_CLOEXEC | O_NONBLOCK;
        fd = adopt(CALL(open, stand_in, flags | O_CREAT, 0600), id, SHARED_FILE);
        CALL(unlink, stand_in);
        if (fd >= 0)
            described(fd)->file = open.extra;
    }
    unlock();
    return fd;
}

long open_path(const char *path, long flags, long mode) {
    struct frame call = {{(long)path, flags, mode}, .number = SYS_open};
    long result = path_call(&call);
    return result == PASS ? pass_on(&call) : result;
}

/* `path` is absolute. */
long change_folder(const char *path) {
    struct stat status;
    bool shared = is_shared(path);
    long result = shared ? ASK_PATH(STAT, path, .answer = &status, .room = sizeof status) : 0;
    if (result < 0 || (shared && !S_ISDIR(status.st_mode)))
        return result < 0 ? result : -ENOTDIR;
    size_t length = shared ? strlen(path) - (path[strlen(path) - 1] == '/') : 0;
    lock();
    /* Nothing can be found or made in Gramine's own working folder meanwhile. */
    if ((result = CALL(chdir, shared ? "/dev/attestation" : path)) == 0) {
        memcpy(state.cwd, path, length);
        state.cwd[length] = 0;
    }
    unlock();
    return result;
}

/* `call` names two files. `folders` is 1 if a folder's descriptor precedes each name. */
__attribute__((noinline)) static long rename_call(const struct frame *call, int folders) {
    const long *a = call->argument;
    char both[2 * PATH_MAX];
    bool first_moved, second_moved;
    bool first = resolve(folders ? (int)a[0] : AT_FDCWD, (char *)a[folders], both, &first_moved);
    char *target = both + strlen(both) + 1;
    long folder = folders ? (int)a[2] : AT_FDCWD;
    bool second = resolve(folder, (char *)a[1 + 2 * folders], target, &second_moved);
    if (first && second)
        return ASK(RENAME, .data = both, .length = target - both + strlen(target));
    if (first || second)
        return *both && *target ? -EXDEV : -ENOENT;
    if (is_read_only(both) || is_read_only(target))
        return -EROFS;
    return first_moved || second_moved ? CALL(rename, both, target) : PASS;
}

/* `a` holds the arguments that follow the name. */
static long shared_path_call(long number, const char *path, const long *a) {
    struct stat status;
    long result;
    switch (number) {
    case SYS_open: case SYS_openat:
        return open_shared(path, (int)a[0], a[1]);
    case SYS_creat:
        return open_shared(path, O_WRONLY | O_CREAT | O_TRUNC, a[0]);
    case SYS_stat: case SYS_lstat: case SYS_newfstatat:
        return ASK_PATH(STAT, path, .answer = (void *)a[0], .room = sizeof status);
    case SYS_access: case SYS_faccessat:
        return ASK_PATH(ACCESS, path, .a = (int)a[0]);
    case SYS_mkdir: case SYS_mkdirat:
        lock();
        result = ASK_LOCKED(MKDIR, .a = less_umask(a[0]), .data = path, .length = strlen(path));
        unlock();
        return result;
    case SYS_rmdir: case SYS_unlink: case SYS_unlinkat:
        if (number == SYS_rmdir || (number == SYS_unlinkat && a[0] & AT_REMOVEDIR))
            return ASK_PATH(RMDIR, path);
        return ASK_PATH(UNLINK, path);
    case SYS_chmod: case SYS_fchmodat:
        return ASK_PATH(CHMOD, path, .a = a[0] & 07777);
    case SYS_truncate:
        return ASK_PATH(TRUNCATE, path, .a = a[0]);
    }
    if ((result = ASK_PATH(STAT, path, .answer = &status, .room = sizeof status)) < 0)
        return result;
    if (number == SYS_statfs) /* Gramine gives the same made-up figures for every folder */
        return CALL(statfs, "/dev", a[0]);
    return number == SYS_readlink || number == SYS_readlinkat ? -EINVAL : 0; /* or else chown */
}

/* Linux's error for a change to a read-only folder, or else PASS. Gramine lets some seem to work. */
static long refuse_change(long number, const char *path, const long *a) {
    bool creates = false;
    switch (number) {
    case SYS_creat: case SYS_rmdir: case SYS_unlink: case SYS_unlinkat:
        return -EROFS;
    case SYS_mkdir: case SYS_mkdirat:
        return CALL(access, path, F_OK) ? -EROFS : -EEXIST;
    case SYS_open: case SYS_openat:
        creates = a[0] & O_CREAT;
        if (a[0] & (O_ACCMODE | O_TRUNC))
            break;
        return creates && CALL(access, path, F_OK) ? -EROFS : PASS;
    case SYS_access: case SYS_faccessat:
        if (!(a[0] & W_OK))
            return PASS;
        break;
    case SYS_chmod: case SYS_fchmodat: case SYS_truncate:
    case SYS_chown: case SYS_lchown: case SYS_fchownat:
        break;
    default:
        return PASS;
    }
    return creates ? -EROFS : CALL(access, path, F_OK) ?: -EROFS;
}

static long descriptor_by_name(long number, long fd, char *name, const long *a) {
    long length;
    switch (number) {
    case SYS_open: case SYS_openat:
        if (described(fd)->kind == SHARED_FILE && name_of(fd, name) >= 0)
            if ((length = open_shared(name, (int)a[0] & ~O_CREAT, 0)) != -ENOENT)
                return length;
        long command = a[0] & O_CLOEXEC ? F_DUPFD_CLOEXEC : F_DUPFD;
        return duplicate(&(struct frame){{fd, command}, .number = SYS_fcntl});
    case SYS_stat: case SYS_newfstatat:
        return ASK(STATUS, described(fd)->id, .answer = (void *)a[0], .room = sizeof(struct stat));
    case SYS_readlink: case SYS_readlinkat:
        if ((length = name_of(fd, name)) < 0)
            return PASS;
        length = (long)strlen(name) < (int)a[1] ? (long)strlen(name) : (int)a[1];
        memcpy((char *)a[0], name, length < 0 ? 0 : length);
        return length;
    }
    return PASS;
}

__attribute__((noinline)) static long named_call(const struct frame *call, int place) {
    char path[PATH_MAX];
    bool is_rewritten;
    const long *a = call->argument;
    long folder = place ? (int)a[0] : AT_FDCWD, fd;
    if (call->number == SYS_newfstatat && a[1] && !*(char *)a[1] && a[3] & AT_EMPTY_PATH) {
        bool is_ours = described(folder) && described(folder)->kind >= SHARED_FILE;
        return is_ours ? descriptor_by_name(call->number, folder, path, a + 2) : PASS;
    }
    bool shared = resolve(folder, (char *)a[place], path, &is_rewritten);
    if (call->number == SYS_chdir)
        return *path ? change_folder(path) : PASS;
    if (shared)
        return shared_path_call(call->number, path, a + place + 1);
    if ((fd = descriptor_named(path)) >= 0)
        return descriptor_by_name(call->number, fd, path, a + place + 1);
    long refusal = is_read_only(path) ? refuse_change(call->number, path, a + place + 1) : PASS;
    if (refusal != PASS)
        return refusal;
    struct frame rewritten = *call;
    rewritten.argument[place] = (long)path;
    return is_rewritten ? pass_on(&rewritten) : PASS;
}

__attribute__((noinline)) static long working_folder(char *out, unsigned long room) {
    char name[PATH_MAX];
    long length = name_of(AT_FDCWD, name);
    if (length < 0 || (unsigned long)length > room)
        return length < 0 ? length : -ERANGE;
    memcpy(out, name, length);
    return length;
}

long path_call(struct frame *call) {
    switch (call->number) {
    case SYS_getcwd:
        return state.cwd[0] ? working_folder((char *)call->argument[0], call->argument[1]) : PASS;
    case SYS_rename: case SYS_renameat:
        return rename_call(call, call->number == SYS_renameat);
    case SYS_open: case SYS_creat: case SYS_stat: case SYS_lstat: case SYS_access: case SYS_mkdir:
    case SYS_rmdir: case SYS_unlink: case SYS_chmod: case SYS_truncate:
    case SYS_chdir: case SYS_readlink: case SYS_statfs: case SYS_chown: case SYS_lchown:
        return named_call(call, 0);
    case SYS_openat: case SYS_newfstatat: case SYS_faccessat: case SYS_mkdirat: case SYS_unlinkat:
    case SYS_fchmodat: case SYS_readlinkat: case SYS_fchownat:
        return named_call(call, 1);
    }
    return PASS;
}
