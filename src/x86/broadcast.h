/* The BRGEMM itself: one register tile of sum_i A_i * B_i, with columns in the lanes.
 *
 *                     B: one row, in `vectors` registers
 *                     [ b0 | b1 | b2 | b3 ]
 *     A[0][k] ->      [ s  | s  | s  | s  ]
 *     A[1][k] ->      [ s  | s  | s  | s  ]      each s += a * b
 *     ...
 *
 * A step loads rows + vectors values and does rows * vectors multiplies, which is why the tile is
 * as large as the registers allow. A small tile has too few sums to hide the multiplier's latency,
 * so it keeps several chains of them, for alternate steps. */
#ifndef DNL_X86_BROADCAST_H
#define DNL_X86_BROADCAST_H

#include "interleave.h"
#include "multiply.h"

enum { DNL_MAX_CHAINS = 8 }; /* two multipliers with a latency of four cycles */

typedef struct dnl_chains {
    int count;
    int depth; /* how much of a group the step has */
    dnl_registers tile[DNL_MAX_CHAINS];
} dnl_chains;

/* Reads row k of B's source into registers. While the multipliers are busy the store ports are
 * idle, so packing B on its first use costs next to nothing. */
DNL_COLD static void dnl_emit_source_vectors(dnl_generator *g, const dnl_chains *chains, int k,
                                             int vector, dnl_rm *b_row)
{
    const dnl_layout *b = &g->desc->layout[DNL_SLOT_B];
    int group = g->desc->format.group, size = 4 / group;
    int64_t stride = g->packing ? g->desc->b_source_row : b->row / group;
    int count = (int)dnl_min(chains->tile[0].cols - vector * g->lanes, (int64_t)group * g->lanes);
    dnl_span span = {dnl_mem(DNL_B, stride * k * group + (int64_t)vector * g->lanes * size), size,
                     count, size};
    if (group > 1) {
        dnl_emit_interleave(g, span, stride, chains->depth, &b_row[vector]);
    } else {
        b_row[vector] = dnl_reg(dnl_take(g));
        dnl_emit_load(g, b_row[vector].base, span, DNL_VMOVUPS);
    }
    for (int v = vector; g->packing && (v - vector) * g->lanes < count; v++)
        dnl_x86_mv(g->x, DNL_VMOVUPS_TO, dnl_within(g, dnl_mem(DNL_B_COPY, 0), b, k, v),
                   b_row[v].base);
}

/* A[row][k] in every lane. A group that ends early is read with what comes before it, and shifted.
 */
DNL_COLD static dnl_rm dnl_emit_a(dnl_generator *g, int row, int k, int depth, bool inside)
{
    const dnl_layout *a = &g->desc->layout[DNL_SLOT_A];
    int missing = a->padded ? 0 : 4 - 4 * depth / g->desc->format.group; /* bytes */
    dnl_rm at = dnl_mem(DNL_A, row * a->row + k * a->col - missing);
    if (inside && !missing)
        return dnl_broadcast(at);
    int reg = dnl_take(g);
    dnl_x86_vm(g->x, DNL_VBROADCASTSS, reg, at);
    if (missing)
        dnl_x86_vmi(g->x, DNL_VPSRLD, reg, dnl_reg(reg), 8 * missing);
    return dnl_reg(reg);
}

/* One step along k: load a row of B, then add it to each row of the tile, scaled by A[row][k]. */
DNL_COLD static void dnl_emit_broadcast_step(dnl_generator *g, const void *sums, int k)
{
    const dnl_chains *chains = (const dnl_chains *)sums;
    const dnl_registers *tile = &chains->tile[k % chains->count];
    const dnl_layout *b = &g->desc->layout[DNL_SLOT_B];
    /* AVX-512 can broadcast inside the multiply, which pays if A's value is used only once. */
    dnl_format format = g->desc->format;
    bool a_inside =
        dnl_is_avx512(g) && tile->vectors == 1 && format.a != DNL_U8 && format.a != DNL_S16;
    bool from_source = g->packing || g->desc->interleaves_b;
    dnl_rm a_col[DNL_MAX_VECTORS], b_row[DNL_MAX_VECTORS];
    for (int v = tile->vectors - 1; from_source && v >= 0; v--)
        if (v % format.group == 0)
            dnl_emit_source_vectors(g, chains, k, v, b_row);

    /* The shorter side waits in registers while the longer one goes by. */
    bool by_rows = from_source || tile->rows >= tile->vectors;
    for (int i = 0; i < tile->rows * tile->vectors; i++) {
        int row = by_rows ? i / tile->vectors : i % tile->rows;
        int v = by_rows ? i % tile->vectors : i / tile->rows;
        if (v == 0)
            a_col[row] = dnl_emit_a(g, row, k, chains->depth, a_inside);
        if (row == 0 && !from_source)
            b_row[v] = dnl_emit_b_vector(g, dnl_within(g, dnl_mem(DNL_B, 0), b, k, v),
                                         b->padded ? g->lanes : dnl_lanes_in(g, tile->cols, v),
                                         tile->rows > 1 || a_inside);
        dnl_emit_multiply(g, tile->reg[row * tile->vectors + v], a_col[row], b_row[v]);
        if (row == tile->rows - 1)
            dnl_drop(g, b_row[v]);
        if (v == tile->vectors - 1)
            dnl_drop(g, a_col[row]);
    }
}

/* One term: its whole groups, and then what is left of k. Returns as dnl_emit_walk does. */
DNL_COLD static int64_t dnl_emit_term(dnl_generator *g, const dnl_walk *walk)
{
    int64_t moved = dnl_emit_walk(g, walk);
    int rest = (int)(g->desc->k % g->desc->format.group);
    if (rest) { /* never on a matrix unit, whose sums are of another type */
        dnl_chains last = *(const dnl_chains *)walk->sums;
        last.depth = rest;
        DNL_MARK(g->x, "the tail of k");
        dnl_emit_broadcast_step(g, &last, (int)(walk->steps - moved));
    }
    return moved;
}

/* The batch-reduce loop: the sums stay in their registers from one term to the next. */
DNL_COLD static void dnl_emit_terms(dnl_generator *g, const dnl_walk *walk)
{
    dnl_x86 *x = g->x;
    DNL_MARK(x, g->desc->batch == DNL_BATCH_SINGLE ? "point at A and B" : "batch loop: a term");
    if (g->desc->batch == DNL_BATCH_SINGLE) {
        dnl_emit_operand_starts(g);
        dnl_emit_term(g, walk);
    } else if (g->desc->batch == DNL_BATCH_STRIDED) {
        dnl_emit_operand_starts(g);
        dnl_loop loop = dnl_emit_loop(g, DNL_TERMS, DNL_ARGUMENT(count));
        int64_t moved = dnl_emit_term(g, walk);
        DNL_MARK(x, "batch loop: on to the next term");
        if (moved) {
            dnl_x86_ri(x, DNL_X_SUB_I, DNL_A, moved * walk->a_step);
            dnl_x86_ri(x, DNL_X_SUB_I, DNL_B, moved * walk->b_step);
        }
        dnl_x86_rm(x, DNL_X_ADD, DNL_A, DNL_ARGUMENT(a_step));
        dnl_x86_rm(x, DNL_X_ADD, DNL_B, DNL_ARGUMENT(b_step));
        dnl_emit_loop_end(g, loop);
    } else {
        dnl_x86_rm(x, DNL_X_MOV, DNL_PAIR, DNL_ARGUMENT(pairs));
        dnl_loop loop = dnl_emit_loop(g, DNL_TERMS, DNL_ARGUMENT(count));
        dnl_emit_operand_starts(g);
        dnl_x86_rm(x, DNL_X_ADD, DNL_A, dnl_mem(DNL_PAIR, offsetof(dnl_pair, a)));
        dnl_x86_rm(x, DNL_X_ADD, DNL_B, dnl_mem(DNL_PAIR, offsetof(dnl_pair, b)));
        dnl_emit_term(g, walk);
        DNL_MARK(x, "batch loop: on to the next term");
        dnl_x86_ri(x, DNL_X_ADD_I, DNL_PAIR, sizeof(dnl_pair));
        dnl_emit_loop_end(g, loop);
    }
}

/* The registers that a tile needs: its sums, its shorter side, one of the other, and the step's
 * own. */
DNL_COLD static int dnl_broadcast_registers(dnl_format format, int rows, int vectors, int chains)
{
    return rows * vectors * chains + (int)dnl_min(rows, vectors) + 1 +
           dnl_multiply_registers(format);
}

/* The chains that keep the multipliers busy, if there are registers and steps enough for them. */
DNL_COLD static int dnl_broadcast_chains(dnl_format format, int registers, int rows, int vectors,
                                         int64_t k)
{
    int chains = 1;
    while (rows * vectors * chains < DNL_MAX_CHAINS && k / format.group >= (int64_t)4 * chains &&
           dnl_broadcast_registers(format, rows, vectors, 2 * chains) <= registers)
        chains *= 2;
    return chains;
}

/* Gives the tile its registers, holding zeros or the operand `seed`. */
DNL_COLD static void dnl_emit_first_sums(dnl_generator *g, dnl_registers *tile, int seed)
{
    const dnl_layout *layout = &g->desc->layout[seed];
    dnl_rm corner = seed ? dnl_emit_address(g, DNL_LOADS, seed) : dnl_reg(0);
    for (int i = 0; i < tile->rows * tile->vectors; i++) {
        int reg = dnl_take(g), row = i / tile->vectors, vector = i % tile->vectors;
        dnl_rm at = dnl_within(g, corner, layout, row, vector);
        if (!seed)
            dnl_emit_zero(g, reg);
        else if (row > 0 && layout->row == 0)
            dnl_x86_vm(g->x, DNL_VMOVUPS, reg, dnl_reg(tile->reg[vector]));
        else
            dnl_emit_load(g, reg,
                          dnl_span_of(g, at, layout, 4, dnl_lanes_in(g, tile->cols, vector)),
                          DNL_VMOVUPS);
        tile->reg[i] = (uint8_t)reg;
    }
}

DNL_COLD static void dnl_emit_broadcast_tile(dnl_generator *g, dnl_registers *tile)
{
    const dnl_kernel_desc *desc = g->desc;
    int size = tile->rows * tile->vectors;
    dnl_chains chains;
    chains.count = desc->chains;
    chains.depth = desc->format.group;
    if (chains.depth > 1 && (g->packing || desc->interleaves_b))
        dnl_emit_group_mask(g, DNL_MASK_K, tile->cols, chains.depth);
    if (desc->row_counts == DNL_ROWS_ANY && tile->rows < desc->mr)
        chains.count = dnl_broadcast_chains(desc->format, dnl_free_count(g), tile->rows,
                                            desc->nr / g->lanes, desc->k);
    DNL_MARK(g->x, "start the sums from %s", desc->seed ? "the bias" : "zero");
    for (int c = 0; c < chains.count; c++) {
        chains.tile[c] = *tile;
        dnl_emit_first_sums(g, &chains.tile[c], c == 0 ? desc->seed : 0);
    }

    dnl_walk walk = {desc->k / desc->format.group,
                     desc->layout[DNL_SLOT_A].col,
                     desc->layout[DNL_SLOT_B].row,
                     size,
                     tile->vectors,
                     chains.count,
                     dnl_emit_broadcast_step,
                     &chains};
    if (desc->k)
        dnl_emit_terms(g, &walk);

    DNL_MARK(g->x, "add up the %d chains", chains.count);
    for (int half = chains.count / 2; half; half /= 2)
        for (int c = 0; c < half; c++)
            for (int i = 0; i < size; i++)
                dnl_emit_add_into(g, chains.tile[c].reg[i], chains.tile[c + half].reg[i]);
    *tile = chains.tile[0];
}

#endif
