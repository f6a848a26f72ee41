/* Whether a path is the supervisor's to follow, or Gramine's.
 *
 * Gramine has no links, so a path can be followed as text until it enters a shared folder. */
#include "shim.h"

/* Each holds one name after another, and ends with an empty one. The aliases come in pairs. */
static const char memory_folders[] = MEMORY_FOLDERS, other_folders[] = OTHER_FOLDERS;
static const char aliases[] = ALIASES;

bool has_been_led_out; /* of the shared folders, by a path that began in one */

static const char *below(const char *path, const char *folder) {
    const char *rest = after(path, folder);
    return rest && (!*rest || *rest == '/') ? rest : NULL;
}

bool is_within(const char *path, const char *folders) {
    for (; *folders; folders += strlen(folders) + 1)
        if (below(path, folders))
            return true;
    return false;
}

/* `path` is absolute and not shared. These three are Gramine's own, and never reach the host. */
bool is_read_only(const char *path) {
    return *path && !is_within(path, "/dev\0/proc\0/gramine/memory\0");
}

/* Gramine gives this process empty ones of its own. Code that evades the shim must not use them. */
void close_own_folders(void) {
    for (const char *folder = memory_folders; *folder; folder += strlen(folder) + 1)
        CALL(chmod, folder, 0);
}

/* Returns `path`, or what it is another name for, which it writes to `room`. */
const char *alias_of(const char *path, char *room) {
    for (const char *from = aliases, *to, *rest; *from; from = to + strlen(to) + 1) {
        to = from + strlen(from) + 1;
        if ((rest = below(path, from)) && strlen(to) + strlen(rest) < PATH_MAX) {
            memcpy(room, to, strlen(to));
            memcpy(room + strlen(to), rest, strlen(rest) + 1);
            return room;
        }
    }
    return path;
}

/* If `path` begins with the name of a shared descriptor, as /dev/stdout is, begin there. */
static void begin_at_descriptor(const char *path, bool follows, struct name *name) {
    const char *digits = after(path, "/dev/fd/") ?: after(path, "/proc/self/fd/"), *rest = digits;
    long fd = 0;
    for (; rest && *rest >= '0' && *rest <= '9' && fd < MAX_DESCRIPTORS; rest++)
        fd = fd * 10 + *rest - '0';
    rest = rest == digits ? NULL : rest;
    static const char streams[][12] = {"/dev/stdin", "/dev/stdout", "/dev/stderr"};
    for (int number = 0; !rest && number < 3; number++)
        rest = after(path, streams[fd = number]);
    if (!rest || !shared(fd) || (*rest ? *rest != '/' : !follows))
        return;
    while (*rest == '/')
        rest++;
    name->start = shared(fd)->id;
    name->is_shared = true;
    memcpy(name->text, rest, strlen(rest) + 1); /* upwards, so the two may overlap */
}

/* Writes the path of one of Gramine's folders, and returns its length, in which "/" is 0. */
long path_of(long folder, char *out) {
    char link[40];
    numbered(link, "/proc/self/fd/", folder);
    long length = folder == AT_FDCWD ? CALL(getcwd, out, PATH_MAX) - 1
                                     : CALL(readlink, link, out, PATH_MAX - 1);
    return length > 0 && *out == '/' ? length == 1 ? 0 : length : -1;
}

/* An empty `name->text` that is not shared means that Gramine will find fault with `path`. */
void resolve(long folder, const char *path, bool follows, struct name *name) {
    char *out = name->text;
    name->start = *out = 0;
    name->is_shared = name->is_rewritten = false;
    if (!path || !*path || strlen(path) >= PATH_MAX)
        return;
    if (*path != '/')
        name->start = folder == AT_FDCWD ? state.cwd : shared(folder) ? shared(folder)->id : 0;
    char room[PATH_MAX];
    const char *given = path;
    name->is_rewritten = (path = alias_of(path, room)) != given;
    long length = *path == '/' || name->start ? 0 : path_of(folder, out);
    name->is_shared = name->start;
    bool wants_folder = false;
    while (length >= 0 && *path && !name->is_shared) {
        long size = 0;
        while (path[size] && path[size] != '/')
            size++;
        bool is_dots = size && size <= 2 && path[0] == '.' && path[size - 1] == '.';
        wants_folder = is_dots || path[size];
        if (is_dots && size == 2) {
            while (length && out[--length] != '/')
                continue;
        } else if (size && !is_dots && length + size + 3 > PATH_MAX) {
            length = -1;
            break;
        } else if (size && !is_dots) {
            out[length++] = '/';
            memcpy(out + length, path, size);
            length += size;
        }
        out[length] = 0;
        name->is_shared = is_within(out, memory_folders) || is_within(out, other_folders);
        path += size + (path[size] == '/' && !name->is_shared);
    }
    const char *rest = name->is_shared ? path : wants_folder || !length ? "/" : "";
    if (length < 0 || length + strlen(rest) >= PATH_MAX) {
        name->is_shared = name->is_rewritten = false;
        *out = 0;
        return;
    }
    memcpy(out + length, rest, strlen(rest) + 1);
    if (!name->is_shared)
        begin_at_descriptor(out, follows, name);
}

/* Returns PASS if the path leads out of the shared folders. `name` then says where. */
long ask_about(struct name *name, struct request *request) {
    for (int turn = 0; name->is_shared; turn++) {
        if (turn == 2) /* a link to /dev/fd/N leads out and back in, but only once */
            return -ELOOP;
        request->id = name->start;
        request->data = request->elsewhere = name->text;
        request->length = strlen(name->text);
        long result = ask(request);
        if (result != ELSEWHERE)
            return result;
        name->start = name->is_shared = false;
        name->is_rewritten = has_been_led_out = true;
        begin_at_descriptor(name->text, true, name);
    }
    return PASS;
}
