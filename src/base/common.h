/* What every file needs: the libc headers, arithmetic and error reports. */
#ifndef DNL_BASE_COMMON_H
#define DNL_BASE_COMMON_H

#include "../api.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#if defined(__x86_64__) || defined(_M_X64)
#define DNL_X86_64 1
#else
#define DNL_X86_64 0
#endif

#if DNL_X86_64 && !defined(DNNL_LITE_NO_JIT)
#define DNL_JIT 1
#else
#define DNL_JIT 0
#endif

/* clang-cl has GNU C's extensions without saying so. */
#if defined(__GNUC__) || defined(__clang__)
#define DNL_GNU_C 1
#else
#define DNL_GNU_C 0
#endif

#if DNL_GNU_C && !defined(_WIN32)
#define DNL_PRINTF(string, first) __attribute__((format(printf, string, first)))
#else
#define DNL_PRINTF(string, first)
#endif

#if DNL_GNU_C
#define DNL_MAYBE_UNUSED __attribute__((unused))
#else
#define DNL_MAYBE_UNUSED
#endif

/* Marks a function that only creation calls. Compilers then favour size in its callers too.
 * To clang, `cold` is only -Os, and `minsize` is -Oz. gcc takes a fifth less time over the library
 * with these at -O1. Before version 12, asking for that would drop the user's other flags. */
#if defined(__GNUC__) && defined(__clang__)
#define DNL_COLD __attribute__((cold, noinline, minsize))
#elif defined(__GNUC__) && __GNUC__ >= 12 && defined(__OPTIMIZE__) && !defined(__OPTIMIZE_SIZE__)
#define DNL_COLD __attribute__((cold, noinline, optimize("O1")))
#elif defined(__GNUC__)
#define DNL_COLD __attribute__((cold, noinline))
#else
#define DNL_COLD
#endif

/* For the checks of a run, which are much of a tiny op's time: they should fall straight through.
 */
#if DNL_GNU_C
#define DNL_RARELY(condition) __builtin_expect(!!(condition), 0)
#define DNL_ALWAYS_INLINE static inline __attribute__((always_inline))
#else
#define DNL_RARELY(condition) (!!(condition))
#define DNL_ALWAYS_INLINE static inline
#endif

/* For a loop that gains nothing from the copies that clang would make of it. */
#ifdef __clang__
#define DNL_ROLLED _Pragma("clang loop unroll(disable) vectorize(disable)")
#else
#define DNL_ROLLED
#endif

#define DNL_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define DNL_CLEAR(object) memset(&(object), 0, sizeof(object))

#define DNL_CACHE_LINE 64

static inline int64_t dnl_min(int64_t a, int64_t b)
{
    return a < b ? a : b;
}

static inline int64_t dnl_max(int64_t a, int64_t b)
{
    return a > b ? a : b;
}

static inline double dnl_smaller(double a, double b)
{
    return a < b ? a : b;
}

static inline double dnl_larger(double a, double b)
{
    return a > b ? a : b;
}

static inline int64_t dnl_abs(int64_t a)
{
    return a < 0 ? -a : a;
}

static inline int64_t dnl_div_up(int64_t a, int64_t b)
{
    return (a + b - 1) / b;
}

static inline int64_t dnl_round_up(int64_t a, int64_t multiple)
{
    return dnl_div_up(a, multiple) * multiple;
}

/* The size of the fewest equal blocks, each a multiple of `unit` and at most about `most`. */
DNL_COLD static int64_t dnl_even_block(int64_t total, int64_t most, int64_t unit)
{
    int64_t units = dnl_max(dnl_div_up(total, unit), 1);
    return dnl_min(total, dnl_div_up(units, dnl_div_up(units, dnl_max(most / unit, 1))) * unit);
}

/* The size of about `count` blocks, each a multiple of `unit`. */
DNL_COLD static int64_t dnl_block_for_count(int64_t total, int64_t count, int64_t unit)
{
    return dnl_min(total, dnl_div_up(dnl_div_up(total, unit), count) * unit);
}

/* How many rows this far apart L1 can hold a line of. At a multiple of a page they share
 * one set. */
static inline int64_t dnl_rows_in_l1(int64_t stride)
{
    enum { WAYS = 8, WAY_BYTES = 4096 };
    return WAYS * (WAY_BYTES / dnl_min(dnl_max(stride & -stride, DNL_CACHE_LINE), WAY_BYTES));
}

/* Rounds up to an odd number of cache lines. Rows that far apart fall in different sets. */
static inline int64_t dnl_odd_lines(int64_t bytes)
{
    return (dnl_div_up(bytes, DNL_CACHE_LINE) | 1) * DNL_CACHE_LINE;
}

#define DNL_F32_SIGN 0x80000000u
#define DNL_F32_INFINITY 0x7F800000u /* which is also the field of the exponent */
#define DNL_F32_NAN 0x7FC00000u

static inline uint32_t dnl_float_bits(float value)
{
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float dnl_as_float(uint32_t bits)
{
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* The number in a user's enum. Read as the enum, C++ could assume that it is in range. */
static inline int dnl_enum_number(const void *field, size_t size)
{
    int number;
    if (size == 1) /* as with -fshort-enums */
        return *(const unsigned char *)field;
    memcpy(&number, field, sizeof number);
    return number;
}

/* Fills in `error`, which may be null, and returns false, so that a check can end with
 * `return dnl_fail(...)`. */
DNL_PRINTF(3, 4)
static bool dnl_fail(dnl_error *error, dnl_status status, const char *format, ...)
{
    if (error) {
        va_list values;
        va_start(values, format);
        error->status = status;
        vsnprintf(error->message, sizeof error->message, format, values);
        va_end(values);
    }
    return false;
}

static bool dnl_no_memory(dnl_error *error)
{
    return dnl_fail(error, DNL_NO_MEMORY, "out of memory");
}

/* Checks that a user's enum is from 0 to `last`. */
#define DNL_CHECK_ENUM(field, name, last, error) \
    dnl_check_enum(dnl_enum_number(&(field), sizeof(field)), name, last, error)

static bool dnl_check_enum(int number, const char *name, int last, dnl_error *error)
{
    return (number >= 0 && number <= last) ||
           dnl_fail(error, DNL_INVALID, "%s is the unknown value %d", name, number);
}

static inline void dnl_succeed(dnl_error *error)
{
    if (error) {
        error->status = DNL_OK;
        error->message[0] = '\0';
    }
}

DNNL_LITE_API const char *dnl_status_text(dnl_status status)
{
    static const char *const texts[] = {
        "success",
        "a descriptor or an argument is invalid, or the call does not suit the op",
        "out of memory",
        "the op, the arguments or a live tensor is null",
        "a pointer was given for a tensor that does not take one in this call",
        "an output, the scratch or the workspace overlaps another tensor",
        "the scratch or the workspace is missing or too small",
        "a size is negative, or over the maximum given at creation",
        "another run is using the op's scratch",
        "OpenCL is missing, or reported an error",
    };
    return (unsigned)status < (unsigned)DNL_COUNT(texts) ? texts[status] : "unknown status";
}

#endif
