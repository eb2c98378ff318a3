/* dnl_sgemm: a matmul for each shape, kept in a bounded cache.
 *
 * A call has an entry to itself while it runs, so nobody waits: a thread that finds the entry for
 * its shape in use makes another. A table of hints, indexed by shape and thread, leads each thread
 * straight back to the entry that it used last. Scratch is lent to a call rather than kept by its
 * op, so an entry costs only a few pages, and shapes that take turns find it in cache.
 *
 * A small shape starts without an op. What that loses is added to its thread's debt, and whichever
 * call takes the debt past the price of an op gets one. So the shapes that cost most get theirs
 * first, and those that never come back waste only a share of the time. */
#ifndef DNL_OPS_SGEMM_H
#define DNL_OPS_SGEMM_H

#include "../platform/atomic.h"
#include "sgemm_plain.h"

enum {
    /* A miss costs as much as a product of 100 x 100 matrices, so there is room for a size that
     * varies from call to call, or for many threads. */
    DNL_SGEMM_ENTRIES = 1024,
    DNL_SGEMM_WINDOW = 64,  /* the entries where one shape may be, which bounds a search */
    DNL_SGEMM_HINTS = 8192, /* many more than entries, so that few collide */
    DNL_SGEMM_BUFFERS = 64
};

/* The cycles that an op costs, three times over, which limits that share. */
enum { DNL_SGEMM_PRICE = 250000 };

typedef struct dnl_sgemm_entry {
    dnl_atomic taken;
    dnl_atomic hash; /* of the key, or 0 if there is no op */
    dnl_atomic used; /* the cache's count of misses at the latest call */
    /* The rest belongs to whoever has taken the entry. */
    float alpha;
    dnl_sgemm_key key;
    dnl_op *op;
    dnl_args args; /* kept, since clearing them takes as long as a tiny product */
} dnl_sgemm_entry;

/* Scratch, which grows to the most that a call has needed. */
typedef struct dnl_sgemm_buffer {
    dnl_atomic taken;
    dnl_atomic debt; /* of the threads that start their search here */
    size_t bytes;
    char *memory;
    dnl_arena arena;
    char gap[DNL_CACHE_LINE]; /* from the next thread's */
} dnl_sgemm_buffer;

/* Time goes by misses, so that a hit writes nothing that other threads read. */
static struct {
    dnl_atomic misses;
    dnl_atomic lanes; /* in the generated code of the latest op, or 0 if it has none */
    dnl_atomic hints[DNL_SGEMM_HINTS];
    dnl_atomic tallies[DNL_SGEMM_HINTS]; /* of the entries, by hash: a 0 saves a search */
    dnl_sgemm_entry entries[DNL_SGEMM_ENTRIES];
    dnl_sgemm_buffer buffers[DNL_SGEMM_BUFFERS];
} dnl_sgemm_cache;

/* ---- From arguments to an op ----------------------------------------------------------------- */

DNL_COLD static dnl_op *dnl_sgemm_create(const dnl_sgemm_key *key, const dnl_sgemm_matrix x[3],
                                         dnl_error *error)
{
    uint32_t alpha = (uint32_t)(key->forms >> 16);
    float beta = dnl_as_float((uint32_t)key->beta);
    dnl_ordered_desc ordered;
    dnl_matmul_desc *desc = &ordered.matmul;
    dnl_tensor *tensors[] = {&desc->src, &desc->weights, &desc->dst};

    DNL_CLEAR(ordered);
    ordered.order = dnl_sgemm_order(key, x);
    desc->options.caller_scratch = true;
    for (int i = 0; i < 3; i++)
        *tensors[i] = DNL_STRIDED(DNL_TENSOR(DNL_F32, x[i].rows, x[i].cols), x[i].row, x[i].col);
    if (alpha == DNL_ALPHA_ZERO || key->k == 0) /* then no NaN may come from A, B or alpha */
        desc->src.shape[1] = desc->weights.shape[0] = 0;
    else if (alpha == DNL_ALPHA_OTHER)
        desc->post[0] = dnl_binary(DNL_MUL, DNL_TENSOR(DNL_F32, 1));
    if (beta != 0)
        desc->post[1] = dnl_sum(beta);
    return dnl_create("matmul", dnl_ordered_recipe, &ordered, &desc->options, error);
}

/* Whether the call leaves C as it is. */
static bool dnl_sgemm_does_nothing(const dnl_sgemm_key *key)
{
    bool no_product = key->forms >> 16 == DNL_ALPHA_ZERO || key->k == 0;
    return key->m == 0 || key->n == 0 || (no_product && key->beta == dnl_float_bits(1));
}

/* ---- Scratch --------------------------------------------------------------------------------- */

/* A thread is known by its stack, and mistaking one for another costs only a search. */
static inline uint32_t dnl_sgemm_thread(void)
{
    char on_stack = 0;
    return (uint32_t)((uintptr_t)&on_stack >> 16);
}

/* An index below `count`. Multiplying by the golden ratio stirs every bit into the top ones. */
static inline int dnl_sgemm_spread(uint32_t x, int count)
{
    return (int)((uint64_t)(x * 0x9e3779b9u) * (uint64_t)count >> 32);
}

/* With 0 bytes it only frees. */
static void dnl_sgemm_resize(dnl_sgemm_buffer *buffer, size_t bytes)
{
    dnl_arena_free(buffer->arena);
    DNL_CLEAR(buffer->arena);
    buffer->memory = bytes ? dnl_take_buffer(&buffer->arena, (int64_t)bytes) : NULL;
    buffer->bytes = buffer->memory ? bytes : 0;
}

static dnl_status dnl_sgemm_run_in(dnl_sgemm_entry *entry, dnl_sgemm_buffer *buffer)
{
    if (buffer->bytes < entry->args.scratch_bytes)
        dnl_sgemm_resize(buffer, entry->args.scratch_bytes);
    entry->args.scratch = buffer->memory;
    return buffer->memory ? dnl_run(entry->op, &entry->args) : DNL_NO_MEMORY;
}

/* Each thread starts its search at a buffer of its own. */
static dnl_status dnl_sgemm_run_with_scratch(dnl_sgemm_entry *entry)
{
    int first = dnl_sgemm_spread(dnl_sgemm_thread(), DNL_SGEMM_BUFFERS);
    for (int i = first; i < first + DNL_SGEMM_BUFFERS; i++) {
        dnl_sgemm_buffer *buffer = &dnl_sgemm_cache.buffers[i % DNL_SGEMM_BUFFERS];
        if (dnl_try_hold(&buffer->taken)) {
            dnl_status status = dnl_sgemm_run_in(entry, buffer);
            dnl_let_go(&buffer->taken);
            return status;
        }
    }
    dnl_sgemm_buffer spare;
    DNL_CLEAR(spare);
    dnl_status status = dnl_sgemm_run_in(entry, &spare);
    dnl_sgemm_resize(&spare, 0);
    return status;
}

/* ---- Entries --------------------------------------------------------------------------------- */

/* Never 0. Every call pays for it, so it is only a sum, with weights that keep most keys apart. */
static inline int32_t dnl_sgemm_hash(const dnl_sgemm_key *key)
{
    uint32_t shape = (uint32_t)key->m + 1021 * (uint32_t)key->n + 1048573 * (uint32_t)key->k;
    uint32_t lds = (uint32_t)key->lda + 2 * (uint32_t)key->ldb + 4 * (uint32_t)key->ldc;
    uint32_t rest = 32749 * (lds + 61 * (uint32_t)key->forms) + (uint32_t)key->beta;
    return (int32_t)((shape + rest) * 2 + 1);
}

/* The entry at place `i` of a hash's window. */
static inline dnl_sgemm_entry *dnl_sgemm_place(int32_t hash, int i)
{
    int first = dnl_sgemm_spread((uint32_t)hash, DNL_SGEMM_ENTRIES);
    return &dnl_sgemm_cache.entries[(first + i) % DNL_SGEMM_ENTRIES];
}

static inline dnl_atomic *dnl_sgemm_tally(int32_t hash)
{
    return &dnl_sgemm_cache.tallies[dnl_sgemm_spread((uint32_t)hash, DNL_SGEMM_HINTS)];
}

/* Takes the entry if it is free and holds the op for `key`. */
static inline bool dnl_sgemm_take_match(dnl_sgemm_entry *entry, const dnl_sgemm_key *key)
{
    if (!dnl_try_hold(&entry->taken))
        return false;
    const dnl_sgemm_key *held = &entry->key;
    if (entry->op && held->m == key->m && held->n == key->n && held->k == key->k &&
        held->lda == key->lda && held->ldb == key->ldb && held->ldc == key->ldc &&
        held->beta == key->beta && held->forms == key->forms)
        return true;
    dnl_let_go(&entry->taken);
    return false;
}

/* Takes an empty entry of the window, or else the free one that has gone unused the longest. Null
 * if none is free. */
static dnl_sgemm_entry *dnl_sgemm_take_oldest(int32_t hash)
{
    dnl_atomic_add(&dnl_sgemm_cache.misses, 1);
    for (;;) {
        dnl_sgemm_entry *oldest = NULL;
        uint32_t greatest_age = 0;
        for (int i = 0; i < DNL_SGEMM_WINDOW; i++) {
            dnl_sgemm_entry *entry = dnl_sgemm_place(hash, i);
            uint32_t used = (uint32_t)dnl_atomic_load(&entry->used);
            uint32_t now = (uint32_t)dnl_atomic_load(&dnl_sgemm_cache.misses);
            uint32_t age = dnl_atomic_load(&entry->hash) ? now - used : UINT32_MAX;
            if (!dnl_atomic_load(&entry->taken) && (!oldest || age > greatest_age)) {
                oldest = entry;
                greatest_age = age;
            }
        }
        if (!oldest || dnl_try_hold(&oldest->taken))
            return oldest;
    }
}

/* Puts `op`, which may be null, in place of the one that a taken entry holds. */
DNL_COLD static void dnl_sgemm_replace(dnl_sgemm_entry *entry, dnl_op *op, const dnl_sgemm_key *key)
{
    dnl_destroy(entry->op);
    entry->op = op;
    entry->args.post[0] = &entry->alpha;
    entry->args.scratch_bytes = dnl_inspect(op).scratch_bytes;
    if (op)
        entry->key = *key;
    int32_t hash = op ? dnl_sgemm_hash(key) : 0, old = dnl_atomic_exchange(&entry->hash, hash);
    dnl_atomic_add(dnl_sgemm_tally(hash), hash != 0);
    dnl_atomic_add(dnl_sgemm_tally(old), -(old != 0));
}

/* Runs a taken entry, and gives it back. */
static inline dnl_status dnl_sgemm_run(dnl_sgemm_entry *entry, const dnl_sgemm_operands *operands)
{
    entry->alpha = operands->alpha;
    entry->args.src = operands->a;
    entry->args.weights = operands->b;
    entry->args.dst = operands->c;
    dnl_status status = entry->args.scratch_bytes ? dnl_sgemm_run_with_scratch(entry)
                                                  : dnl_run(entry->op, &entry->args);
    dnl_atomic_store(&entry->used, dnl_atomic_load(&dnl_sgemm_cache.misses));
    dnl_let_go(&entry->taken);
    return status;
}

/* ---- Calls ----------------------------------------------------------------------------------- */

static inline dnl_atomic *dnl_sgemm_hint(const dnl_sgemm_key *key)
{
    uint32_t both = dnl_sgemm_thread() + (uint32_t)dnl_sgemm_hash(key);
    return &dnl_sgemm_cache.hints[dnl_sgemm_spread(both, DNL_SGEMM_HINTS)];
}

static dnl_status dnl_sgemm_run_and_hint(dnl_sgemm_entry *entry, const dnl_sgemm_operands *operands,
                                         dnl_atomic *hint)
{
    dnl_atomic_store(hint, (int32_t)(entry - dnl_sgemm_cache.entries));
    return dnl_sgemm_run(entry, operands);
}

/* Returns false, and clears the debt, if it is time for an op. */
static inline bool dnl_sgemm_borrow(int32_t cycles)
{
    int buffer = dnl_sgemm_spread(dnl_sgemm_thread(), DNL_SGEMM_BUFFERS);
    dnl_atomic *debt = &dnl_sgemm_cache.buffers[buffer].debt;
    int32_t total = dnl_atomic_load(debt) + cycles;
    dnl_atomic_store(debt, total < DNL_SGEMM_PRICE ? total : 0);
    return total < DNL_SGEMM_PRICE;
}

DNL_COLD static dnl_status dnl_sgemm_miss(const dnl_sgemm_key *key, const dnl_sgemm_matrix x[3],
                                          const dnl_sgemm_operands *operands, dnl_atomic *hint)
{
    if (dnl_sgemm_does_nothing(key))
        return DNL_OK;
    dnl_error error;
    dnl_op *op = dnl_sgemm_create(key, x, &error);
    if (!op)
        return error.status;
    dnl_isa isa = op->info.isa;
    dnl_atomic_store(&dnl_sgemm_cache.lanes, isa == DNL_ISA_PORTABLE ? 0
                                             : isa == DNL_ISA_AVX2   ? 8
                                                                     : 16);

    dnl_sgemm_entry *entry = dnl_sgemm_take_oldest(dnl_sgemm_hash(key));
    if (entry) {
        dnl_sgemm_replace(entry, op, key);
        return dnl_sgemm_run_and_hint(entry, operands, hint);
    }

    /* More threads are inside dnl_sgemm than the window has entries. */
    dnl_sgemm_entry spare;
    DNL_CLEAR(spare);
    dnl_sgemm_replace(&spare, op, key);
    dnl_status status = dnl_sgemm_run(&spare, operands);
    dnl_sgemm_replace(&spare, NULL, NULL);
    return status;
}

/* For when the hint was wrong. Passing by value lets the caller keep its copies in registers. */
static dnl_status dnl_sgemm_search(dnl_sgemm_key key, dnl_sgemm_operands operands, dnl_atomic *hint)
{
    int32_t hash = dnl_sgemm_hash(&key);
    int window = dnl_atomic_load(dnl_sgemm_tally(hash)) ? (int)DNL_SGEMM_WINDOW : 0;
    for (int i = 0; i < window; i++) {
        dnl_sgemm_entry *entry = dnl_sgemm_place(hash, i);
        if (dnl_atomic_load(&entry->hash) == hash && dnl_sgemm_take_match(entry, &key))
            return dnl_sgemm_run_and_hint(entry, &operands, hint);
    }

    dnl_sgemm_matrix x[3];
    if (!dnl_sgemm_matrices(&key, x))
        return DNL_INVALID;
    dnl_method order = dnl_sgemm_order(&key, x);
    int op_lanes = dnl_atomic_load(&dnl_sgemm_cache.lanes),
        lanes = order == DNL_METHOD_DOT ? op_lanes : 1;
    if (order == DNL_METHOD_MAP || !op_lanes || !dnl_sgemm_lies_apart(x, &operands) ||
        !dnl_sgemm_borrow(dnl_sgemm_loss(&key, lanes)))
        return dnl_sgemm_miss(&key, x, &operands, hint);
    dnl_sgemm_plainly(x, &operands, dnl_as_float((uint32_t)key.beta), lanes);
    return DNL_OK;
}

DNNL_LITE_API int dnl_sgemm(char transa, char transb, int64_t m, int64_t n, int64_t k, float alpha,
                            const float *a, int64_t lda, const float *b, int64_t ldb, float beta,
                            float *c, int64_t ldc)
{
    uint32_t kind = alpha == 1 ? DNL_ALPHA_ONE : alpha == 0 ? DNL_ALPHA_ZERO : DNL_ALPHA_OTHER;
    uint32_t forms = (uint32_t)(uint8_t)transa | (uint32_t)(uint8_t)transb << 8 | kind << 16;
    dnl_sgemm_key key = {m, n, k, lda, ldb, ldc, dnl_float_bits(beta), forms};
    dnl_sgemm_operands operands = {alpha, a, b, c};

    dnl_atomic *hint = dnl_sgemm_hint(&key);
    dnl_sgemm_entry *entry = &dnl_sgemm_cache.entries[dnl_atomic_load(hint)];
    if (dnl_atomic_load(&entry->hash) == dnl_sgemm_hash(&key) && dnl_sgemm_take_match(entry, &key))
        return dnl_sgemm_run(entry, &operands);
    return dnl_sgemm_search(key, operands, hint);
}

/* Whatever another thread is using is left to it. */
DNNL_LITE_API void dnl_sgemm_release(void)
{
    for (int i = 0; i < DNL_SGEMM_ENTRIES; i++) {
        dnl_sgemm_entry *entry = &dnl_sgemm_cache.entries[i];
        if (dnl_atomic_load(&entry->hash) && dnl_try_hold(&entry->taken)) {
            dnl_sgemm_replace(entry, NULL, NULL);
            dnl_let_go(&entry->taken);
        }
    }
    for (int i = 0; i < DNL_SGEMM_BUFFERS; i++) {
        dnl_sgemm_buffer *buffer = &dnl_sgemm_cache.buffers[i];
        if (dnl_try_hold(&buffer->taken)) {
            dnl_sgemm_resize(buffer, 0);
            dnl_let_go(&buffer->taken);
        }
    }
}

#endif
