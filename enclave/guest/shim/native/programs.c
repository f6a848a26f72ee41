/* Exec. A process keeps its connection, and hands what it knows to the new program's shim. */
#include "shim.h"

#include <elf.h>

#define MAX_INTERPRETERS 4

static long read_at(long fd, void *buffer, long length, long offset) {
    return SHIMMED(pread64, fd, buffer, length, offset);
}

/* Go's note follows the GNU ones if the system's linker made the program. */
static bool has_go_note(long fd, const Elf64_Phdr *segment) {
    struct {
        Elf64_Nhdr head;
        char owner[4];
    } note;
    unsigned long unit = segment->p_align == 8 ? 8 : 4;
    for (unsigned long at = 0; at + sizeof note <= segment->p_filesz;) {
        if (read_at(fd, &note, sizeof note, segment->p_offset + at) != sizeof note)
            return true; /* the host may have failed that read */
        if (note.head.n_namesz && after(note.owner, "Go") && !note.owner[2])
            return true;
        at = (at + sizeof note.head + note.head.n_namesz + unit - 1) & -unit;
        at = (at + note.head.n_descsz + unit - 1) & -unit;
    }
    return false;
}

/* A static program has no loader, and one in Go makes system calls without the C library. */
static bool would_evade_shim(long fd, const Elf64_Ehdr *file) {
    bool has_loader = false;
    Elf64_Phdr segment;
    for (int index = 0; index < file->e_phnum; index++) {
        long offset = file->e_phoff + index * sizeof segment;
        if (read_at(fd, &segment, sizeof segment, offset) != sizeof segment)
            return true;
        has_loader |= segment.p_type == PT_INTERP;
        if (segment.p_type == PT_NOTE && has_go_note(fd, &segment))
            return true;
    }
    return !has_loader;
}

/* Gramine can run only what it can open itself. */
static long copy_program(long fd) {
    CALL(unlink, PROGRAM_COPY);
    long copy = CALL(open, PROGRAM_COPY, O_WRONLY | O_CREAT, 0700), result = copy, offset = 0;
    while (copy >= 0 && (result = SHIMMED(sendfile, copy, fd, &offset, MAX_PAYLOAD_BYTES)) > 0)
        continue;
    CALL(close, copy);
    return result;
}

/* Not on the stack, of which `posix_spawn` gives a child 32 KiB with no guard page. */
static char **new_words(long count) {
    long address = allocate(0, count * sizeof(char *), 0);
    return address < 0 ? NULL : (char **)address;
}

static long replace_program(const char *path, char *const *argv, char *const *given) {
    long count = 0;
    bool has_arenas = false;
    for (; given && given[count]; count++)
        has_arenas |= !!after(given[count], "MALLOC_ARENA_MAX=");
    char **envp = new_words(count + 2);
    if (!envp)
        return -ENOMEM;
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
    CALL(munmap, envp, (count + 2) * sizeof *envp);
    return result;
}

/* `line` follows a script's "#!": an interpreter, and at most one argument. */
static long interpret(char *line, const char *path, char *const *argv, char *const *envp, int depth) {
    long count = 0, used = 0;
    while (argv && argv[count])
        count++;
    char **words = new_words(count + 4), *end = line;
    if (!words)
        return -ENOMEM;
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
    long result = !used ? -ENOEXEC : depth == MAX_INTERPRETERS ? -ELOOP : 0;
    words[used++] = (char *)path;
    for (long index = 1; index < count; index++)
        words[used++] = argv[index];
    words[used] = NULL;
    result = result ?: execute(words[0], words, envp, depth + 1);
    CALL(munmap, words, (count + 4) * sizeof *words);
    return result;
}

union head {
    char text[257];
    Elf64_Ehdr elf;
};

/* Returns 0 for a script, which begins with `head`. Its large frame is gone by then. */
__attribute__((noinline))
static long start_program(const char *path, char *const *argv, char *const *envp, union head *head) {
    struct name name;
    resolve(AT_FDCWD, path, true, &name);
    long result = name.is_shared ? ASK_ABOUT(&name, ACCESS, .a = X_OK, .c = true) : PASS;
    const char *local = name.is_shared ? PROGRAM_COPY : name.is_rewritten ? name.text : path;
    result = result == PASS ? SHIMMED(access, local, X_OK) : result;
    long fd = result < 0 ? result : SHIMMED(open, path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return fd;
    result = read_at(fd, head->text, sizeof head->text - 1, 0);
    if (result >= 0 && after(head->text, ELFMAG)) {
        if (would_evade_shim(fd, &head->elf))
            result = REFUSE(STATIC_PROGRAM);
        else if (name.is_shared)
            result = copy_program(fd);
    } else if (result >= 0 && !after(head->text, "#!")) {
        result = -ENOEXEC;
    }
    SHIMMED(close, fd);
    if (result < 0)
        return result == -EISDIR || result == -ESPIPE ? -EACCES : result;
    return head->text[0] == '#' ? 0 : replace_program(local, argv, envp);
}

long execute(const char *path, char *const *argv, char *const *envp, int depth) {
    union head head = {0};
    return start_program(path, argv, envp, &head) ?: interpret(head.text + 2, path, argv, envp, depth);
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
    guard_termination();
    unlock();
}
