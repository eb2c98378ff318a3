/* The interpreter of lane programs. It does each step for a whole block of elements before the
 * next, so that finding out what to do costs little beside doing it. Its registers are on the
 * stack. */
#ifndef DNL_PORTABLE_INTERPRETER_H
#define DNL_PORTABLE_INTERPRETER_H

#include "move.h"
#include "script.h"

/* The program's input is in the first. There is room to start them at a cache line. */
typedef uint32_t dnl_block_registers[DNL_BLOCK_REGISTERS * DNL_BLOCK_LANES + DNL_CACHE_LINE / 4];

static inline uint32_t *dnl_first_register(dnl_block_registers registers)
{
    return (uint32_t *)(void *)dnl_align(registers, DNL_CACHE_LINE);
}

/* The part of a kernel's elements that is in the registers. */
typedef struct dnl_patch {
    const dnl_call *call;
    uint32_t *registers;
    int64_t row, col; /* of the first element */
    int64_t rows, cols;
    int64_t pitch; /* the lanes for each row: cols, or that in whole vectors */
} dnl_patch;

/* Where a load or store finds the patch. */
static inline dnl_grid dnl_order_grid(const dnl_order *order, const dnl_patch *patch)
{
    const dnl_layout *layout = &order->layout;
    int64_t offset = order->imm + patch->row * layout->row + patch->col * layout->col;
    dnl_grid grid = {patch->call->slot[order->slot] + offset, layout->row, layout->col};
    return grid;
}

static inline bool dnl_has_whole_vectors(const dnl_order *order, const dnl_patch *patch)
{
    return order->layout.col == 4 && (patch->cols == patch->pitch || order->layout.padded);
}

DNL_INLINE void dnl_zero_chunk(uint32_t *lanes, bool avx2)
{
    dnl_vector zero;
    dnl_vector_splat(&zero, 0, avx2);
    DNL_UNROLL
    for (int i = 0; i < DNL_CHUNK; i += dnl_vector_lanes(avx2))
        dnl_vector_store((char *)(lanes + i), &zero, avx2);
}

static inline int64_t dnl_chunks_in(int64_t lanes)
{
    return (lanes + DNL_CHUNK - 1) >> DNL_CHUNK_LOG2;
}

/* Where each base is, for one patch. */
typedef struct dnl_bases {
    uint32_t *first[DNL_BASES];
    ptrdiff_t step[DNL_BASES];
} dnl_bases;

DNL_INLINE dnl_chunks dnl_locate(const dnl_bases *bases, dnl_home home)
{
    dnl_chunks chunks = {bases->first[home.base] + home.lane, bases->step[home.base]};
    return chunks;
}

/* The memory of a load or store, or null unless the patch lies there in chunks. */
DNL_INLINE dnl_chunks dnl_chunks_in_memory(const dnl_order *order, const dnl_patch *patch)
{
    dnl_grid memory = dnl_order_grid(order, patch);
    bool is_one_run = patch->rows == 1 || memory.row == 4 * patch->pitch;
    dnl_chunks chunks = {NULL, is_one_run ? 4 * DNL_CHUNK : (ptrdiff_t)memory.row};
    if ((is_one_run || patch->pitch == DNL_CHUNK) && dnl_has_whole_vectors(order, patch) &&
        ((uintptr_t)memory.start | (uintptr_t)memory.row) % 4 == 0)
        chunks.first = (uint32_t *)(void *)memory.start;
    return chunks;
}

DNL_INLINE void dnl_interpret_access(const dnl_order *order, const dnl_patch *patch,
                                     uint32_t *lanes, uint32_t *end, bool avx2)
{
    dnl_grid memory = dnl_order_grid(order, patch), held = {(char *)lanes, patch->pitch * 4, 4};
    int64_t cols = order->layout.padded ? patch->pitch : patch->cols;
    bool stores = order->op == DNL_LANE_STORE;
    /* Lanes that no element fills are zero: padding depends on it, and denormals are slow. */
    if (!stores) {
        DNL_ROLLED
        do
            dnl_zero_chunk(end -= DNL_CHUNK, avx2);
        while (cols < patch->pitch && end > lanes);
    }

    if (order->size == 4 && memory.col == 4 && cols >= dnl_vector_lanes(avx2)) {
        dnl_copy_vectors(stores ? memory : held, stores ? held : memory, patch->rows, cols, avx2);
        return;
    }
    int64_t rows = patch->rows;
    if (cols == patch->pitch && memory.row == cols * memory.col) {
        cols *= rows;
        rows = 1;
    }
    dnl_move load = {held, memory, 4, order->size, order->is_signed, rows, cols};
    dnl_move store = {memory, held, order->size, 4, false, rows, cols};
    dnl_run_move(stores ? &store : &load, avx2);
}

DNL_INLINE void dnl_locate_step(dnl_chunks at[5], const dnl_order *order, const dnl_bases *bases,
                                dnl_chunks out)
{
    at[0] = out;
    DNL_UNROLL
    for (int i = 0; i < 4; i++)
        at[1 + i] = dnl_locate(bases, order->in[i]);
}

#if DNL_PORTABLE_AVX2
/* Does as many common steps as follow each other, and returns the order after them. */
DNL_FOR_AVX2 DNL_INLINE const dnl_order *dnl_ymm_common_run(const dnl_order *order,
                                                            const dnl_bases *bases, dnl_chunks out,
                                                            int64_t chunks, int last)
{
    for (;; out = dnl_locate(bases, order->out)) {
        dnl_chunks at[5];
        dnl_locate_step(at, order, bases, out);
        if (!dnl_ymm_common_step(order->op, last, DNL_LANES_AT(at, chunks)) || (++order)->may_skip)
            return order;
    }
}

/* A tiny block's time goes mostly on finding the inputs, which takes less for a single chunk. A
 * large one should not keep looking for its last vector. */
DNL_FOR_AVX2 static const dnl_order *
dnl_ymm_common_runs(const dnl_order *order, const dnl_bases *bases, dnl_chunks out, int64_t lanes)
{
    const int last = (int)(lanes - 8) & (DNL_CHUNK - 1);
    if (lanes <= DNL_CHUNK)
        return dnl_ymm_common_run(order, bases, out, 1, last);
    if (lanes % DNL_CHUNK)
        return dnl_ymm_common_run(order, bases, out, dnl_chunks_in(lanes), last);
    return dnl_ymm_common_run(order, bases, out, dnl_chunks_in(lanes), -1);
}
#endif

DNL_INLINE void dnl_compute_one(const dnl_order *order, const dnl_bases *bases, dnl_chunks out,
                                int64_t chunks, bool avx2)
{
    const dnl_lane_op op = order->op;
    dnl_chunks at[5];
    dnl_locate_step(at, order, bases, out);
    if ((!avx2 && dnl_common_step(op, (int)order->imm, DNL_LANES_AT(at, chunks))) ||
        dnl_compute_plainly(op, (int)order->imm, DNL_LANES_AT(at, chunks)))
        return;
    DNL_IF_AVX2(avx2, dnl_compute_by_instruction(op, DNL_LANES_AT(at, chunks)))
    dnl_compute_by_hand(op, DNL_LANES_AT(at, chunks));
}

/* Does one step, whose result goes to `out`, and perhaps more. Returns the next order. */
DNL_INLINE const dnl_order *dnl_compute(const dnl_order *order, const dnl_bases *bases,
                                        dnl_chunks out, int64_t lanes, bool avx2)
{
#if DNL_PORTABLE_AVX2
    const dnl_order *next = avx2 ? dnl_ymm_common_runs(order, bases, out, lanes) : order;
    if (next > order)
        return next;
#endif
    dnl_compute_one(order, bases, out, dnl_chunks_in(lanes), avx2);
    return order + 1;
}

/* An op may run in place, but a step's result must not overlap its inputs. */
DNL_INLINE bool dnl_reads(const dnl_order *order, const dnl_bases *bases, const uint32_t *memory)
{
    bool reads = false;
    for (int i = 0; i < 4; i++)
        reads |= bases->first[order->in[i].base] == memory;
    return reads;
}

DNL_INLINE void dnl_interpret_orders(const dnl_script *script, const dnl_patch *patch, bool avx2)
{
    /* With AVX2, common steps can stop at any vector. */
    const int64_t unit = avx2 && !script->uncommon ? 8 : DNL_CHUNK;
    const int64_t lanes = (patch->rows * patch->pitch + unit - 1) & -unit,
                  chunks = dnl_chunks_in(lanes);
    const bool is_whole = lanes == patch->rows * patch->pitch;
    dnl_bases bases;
    bases.first[DNL_BASE_REGISTERS] = patch->registers;
    bases.first[DNL_BASE_CONSTANTS] = script->constants;
    bases.step[DNL_BASE_REGISTERS] = 4 * DNL_CHUNK;
    bases.step[DNL_BASE_CONSTANTS] = 0;

    for (const dnl_order *order = script->orders; order->op != DNL_LANE_INPUT;) {
        const dnl_chunks held = {patch->registers + order->out.lane, 4 * DNL_CHUNK};
        dnl_chunks memory = {NULL, 0};
        if (order->op > DNL_LANE_STORE || order->op == DNL_LANE_CONSTANT) {
            if (order->may_skip && is_whole)
                memory = dnl_chunks_in_memory(order + 1, patch);
            bool stores = memory.first && !dnl_reads(order, &bases, memory.first);
            order = dnl_compute(order, &bases, stores ? memory : held, lanes, avx2) + stores;
            continue;
        }
        if (order->may_skip && order->op == DNL_LANE_LOAD) {
            size_t base = DNL_BASE_LOADED + order->out.lane / DNL_BLOCK_LANES;
            memory = is_whole ? dnl_chunks_in_memory(order, patch) : memory;
            bases.first[base] = memory.first ? memory.first : held.first;
            bases.step[base] = memory.first ? memory.step : held.step;
        }
        if (!memory.first)
            dnl_interpret_access(order, patch, held.first, held.first + chunks * DNL_CHUNK, avx2);
        order++;
    }
}

DNL_VECTORIZE DNL_FOR_BASELINE static void dnl_interpret_baseline(const dnl_script *script,
                                                                  const dnl_patch *patch)
{
    dnl_interpret_orders(script, patch, false);
}

#if DNL_PORTABLE_AVX2
DNL_VECTORIZE DNL_FOR_AVX2 static void dnl_interpret_avx2(const dnl_script *script,
                                                          const dnl_patch *patch)
{
    dnl_interpret_orders(script, patch, true);
}
#endif

static inline void dnl_interpret(const dnl_script *script, const dnl_patch *patch)
{
    DNL_IF_AVX2(script->avx2, dnl_interpret_avx2(script, patch))
    dnl_interpret_baseline(script, patch);
}

#endif
