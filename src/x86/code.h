/* The buffer that machine code is written into.
 *
 * Code grows up from the middle and its constants grow down, so the distance from an instruction to
 * a constant is known as soon as it is written:
 *
 *     [ free | constants | code | free ]
 *                        ^ origin
 */
#ifndef DNL_X86_CODE_H
#define DNL_X86_CODE_H

#include "../base/memory.h"

enum {
    DNL_FIRST_CODE_BYTES = 16384, /* enough for most ops, so that the buffer seldom moves */
    DNL_LONGEST_INSTRUCTION = 16
};

typedef struct dnl_x86 {
    dnl_arena *arena;
    uint8_t *origin;
    int half;      /* the room on each side of the origin */
    int size;      /* bytes of code */
    int constants; /* bytes of constants */
    int width;     /* bytes in a vector: 32 selects VEX and AVX2, 64 selects EVEX and AVX-512 */
    /* Sticky: why the code is unusable. Emitters carry on regardless, so nobody checks but the last
     * caller. */
    const char *error;
    uint8_t sink[DNL_LONGEST_INSTRUCTION]; /* takes the instructions once memory has run out */
} dnl_x86;

/* Labels for a listing of the code: a phase (by printf's rules), the start of a kernel, and the
 * finished whole. Only tools/explain.c defines them, so they cost the library nothing. */
#ifndef DNL_MARK
#define DNL_MARK(x, ...) ((void)0)
#define DNL_MARK_KERNEL(backend, desc) ((void)0)
#define DNL_MARK_FINISHED(backend) ((void)0)
#endif

DNL_COLD static void dnl_x86_fail(dnl_x86 *x, const char *error)
{
    if (!x->error)
        x->error = error;
}

DNL_COLD static bool dnl_x86_grow(dnl_x86 *x)
{
    int half = x->half ? 2 * x->half : (int)DNL_FIRST_CODE_BYTES;
    uint8_t *buffer =
        x->error ? NULL : (uint8_t *)dnl_arena_aligned(x->arena, 2 * (int64_t)half, 1);
    if (!buffer) {
        dnl_x86_fail(x, "out of memory");
        return false;
    }
    if (x->origin)
        memcpy(buffer + half - x->constants, x->origin - x->constants,
               (size_t)x->constants + (size_t)x->size);
    x->origin = buffer + half;
    x->half = half;
    return true;
}

/* An emitter writes one instruction between a begin and an end. */
static inline uint8_t *dnl_x86_begin(dnl_x86 *x)
{
    if (x->size + DNL_LONGEST_INSTRUCTION > x->half)
        dnl_x86_grow(x);
    return x->error ? x->sink : x->origin + x->size;
}

static inline void dnl_x86_end(dnl_x86 *x, const uint8_t *end)
{
    if (!x->error)
        x->size = (int)(end - x->origin);
}

/* Appends the low `bytes` bytes of a number, least significant first. */
static inline uint8_t *dnl_put(uint8_t *at, int64_t value, int bytes)
{
    for (int i = 0; i < bytes; i++)
        *at++ = (uint8_t)((uint64_t)value >> 8 * i);
    return at;
}

/* Stores a constant whose size is a power of two, once, and returns its offset from the origin. */
static int dnl_x86_intern(dnl_x86 *x, const void *data, int size)
{
    for (int depth = size; depth <= x->constants; depth += size)
        if (x->origin[-depth] == *(const uint8_t *)data &&
            memcmp(x->origin - depth, data, (size_t)size) == 0)
            return -depth;

    int depth = (int)dnl_round_up(x->constants + size, size);
    if (depth > x->half && !dnl_x86_grow(x))
        return 0;
    memset(x->origin - depth, 0, (size_t)(depth - x->constants));
    memcpy(x->origin - depth, data, (size_t)size);
    x->constants = depth;
    return -depth;
}

#endif
