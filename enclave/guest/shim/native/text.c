/* The little of a C library that the shim and its compiler need. */
#include "shim.h"

void *memcpy(void *to, const void *from, size_t length) {
    void *start = to;
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(length) : : "memory");
    return start;
}

void *memset(void *to, int byte, size_t length) {
    void *start = to;
    __asm__ volatile("rep stosb" : "+D"(to), "+c"(length) : "a"(byte) : "memory");
    return start;
}

size_t strlen(const char *text) {
    size_t length = 0;
    while (text[length])
        length++;
    return length;
}

/* The rest of `text` if it begins with `prefix`, and otherwise NULL. */
const char *after(const char *text, const char *prefix) {
    while (*prefix)
        if (*text++ != *prefix++)
            return NULL;
    return text;
}

/* Writes `prefix`, then `number` in decimal. `out` needs 21 bytes beyond the prefix. */
void numbered(char *out, const char *prefix, unsigned long number) {
    size_t end = strlen(prefix);
    memcpy(out, prefix, end++);
    for (unsigned long rest = number; rest >= 10; rest /= 10)
        end++;
    out[end] = 0;
    do
        out[--end] = '0' + number % 10;
    while (number /= 10);
}
